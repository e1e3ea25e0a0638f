/* tensorctl explain: a plan as a table, a Graphviz drawing or JSON. */
#include "client/cli/json.h"
#include "client/cli/model.h"
#include "client/cli/print.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const tensord_value *steps, *values;
} plan_view;

static long id_of(const tensord_value *id) {
    return id && id->type == TENSORD_TYPE_INTEGER ? id->integer : -1;
}

/* A value's id is usually its place in the list. */
static const tensord_value *find_value(const plan_view *plan, long id) {
    const tensord_value *value = tensord_at(plan->values, (size_t)id);
    if (id < 0 || id_of(tensord_get(value, "id")) == id)
        return value;
    for (size_t i = 0; i < tensord_length(plan->values); i++) {
        value = tensord_at(plan->values, i);
        if (id_of(tensord_get(value, "id")) == id)
            return value;
    }
    return NULL;
}

static int print_type(FILE *to, const tensord_value *value) {
    int width = td_print_text(to, td_text_at(value, "dtype"));
    const tensord_value *shape = tensord_get(value, "shape");
    return width + (shape && shape->type == TENSORD_TYPE_LIST ? td_print_value(to, shape) : 0);
}

static void print_operands(const plan_view *plan, const tensord_value *ids, bool with_types) {
    for (size_t i = 0; i < tensord_length(ids); i++) {
        long id = id_of(&ids->items[i]);
        fputs(i ? ", " : "", stdout);
        printf(id < 0 ? "-" : "%%%ld", id);
        if (with_types && id >= 0) {
            putchar(' ');
            print_type(stdout, find_value(plan, id));
        }
    }
}

static int column_width(const plan_view *plan, const char *key) {
    size_t width = strlen(key);
    for (size_t i = 0; i < tensord_length(plan->steps); i++)
        width = TD_MAX(width, strlen(td_text_at(&plan->steps->items[i], key)));
    return (int)TD_MIN(width, 40);
}

/* Shows the sizes that the plan is for, since the server chooses any that --shape leaves open. */
static void print_inputs(const plan_view *plan) {
    for (size_t i = 0; i < tensord_length(plan->values); i++) {
        const tensord_value *value = tensord_at(plan->values, i);
        if (strcmp(td_text_at(value, "home"), "input") != 0)
            continue;
        printf("%%%ld ", id_of(tensord_get(value, "id")));
        print_type(stdout, value);
        fputs(" is ", stdout);
        td_print_text(stdout, td_text_at(value, "name"));
        putchar('\n');
    }
    putchar('\n');
}

static void print_table(const plan_view *plan, const tensord_value *result) {
    static const char *const columns[] = {"op", "kernel", "device", "fusion"};
    int widths[TD_COUNT_OF(columns)];
    print_inputs(plan);
    fputs("step  ", stdout);
    for (size_t c = 0; c < TD_COUNT_OF(columns); c++) {
        widths[c] = column_width(plan, columns[c]);
        printf("%-*s  ", widths[c], columns[c]);
    }
    puts("values");

    size_t count = tensord_length(plan->steps), fused = 0;
    for (size_t i = 0; i < count; i++) {
        const tensord_value *step = &plan->steps->items[i];
        fused += *td_text_at(step, "fusion") != '\0';
        printf("%4zu  ", i);
        for (size_t c = 0; c < TD_COUNT_OF(columns); c++)
            td_print_gap(stdout, td_print_text(stdout, td_text_at(step, columns[c])), widths[c]);
        print_operands(plan, tensord_get(step, "inputs"), false);
        fputs(" -> ", stdout);
        print_operands(plan, tensord_get(step, "outputs"), true);
        putchar('\n');
    }
    printf("\n%zu steps, %zu of them fused, in an arena of ", count, fused);
    td_print_bytes(stdout, tensord_as_number(tensord_get(result, "arena_bytes")));
    putchar('\n');
}

/* Within a label's quotes, where Graphviz reads backslashes and HTML's entities. */
static void print_label_text(const char *text) {
    for (; *text; text++) {
        if (*text == '&')
            fputs("&amp;", stdout);
        else if (*text == '"' || *text == '\\')
            printf("\\%c", *text);
        else
            putchar((unsigned char)*text < ' ' ? ' ' : *text);
    }
}

static void draw_value(const tensord_value *value) {
    const tensord_value *shape = tensord_get(value, "shape");
    printf("  v%ld [label=\"", id_of(tensord_get(value, "id")));
    print_label_text(td_text_at(value, "name"));
    fputs(*td_text_at(value, "name") ? "\\n" : "", stdout);
    print_label_text(td_text_at(value, "dtype"));
    for (size_t axis = 0; axis < tensord_length(shape); axis++)
        printf("%s%ld", axis ? " x " : " ", id_of(&shape->items[axis]));
    puts("\", shape=plaintext];");
}

static void draw_step(const tensord_value *step, size_t index) {
    const char *fusion = td_text_at(step, "fusion");
    printf("  s%zu [label=\"", index);
    print_label_text(td_text_at(step, "op"));
    fputs(*fusion ? "\\n" : "", stdout);
    print_label_text(fusion);
    printf("\", shape=box, style=filled, fillcolor=%s];\n", *fusion ? "lightblue" : "whitesmoke");

    const tensord_value *inputs = tensord_get(step, "inputs");
    for (size_t i = 0; i < tensord_length(inputs); i++)
        if (id_of(&inputs->items[i]) >= 0)
            printf("  v%ld -> s%zu;\n", id_of(&inputs->items[i]), index);
    const tensord_value *outputs = tensord_get(step, "outputs");
    for (size_t i = 0; i < tensord_length(outputs); i++)
        if (id_of(&outputs->items[i]) >= 0)
            printf("  s%zu -> v%ld;\n", index, id_of(&outputs->items[i]));
}

static void draw(const plan_view *plan) {
    puts("digraph plan {\n  node [fontname=Helvetica, fontsize=10];");
    for (size_t i = 0; i < tensord_length(plan->values); i++)
        draw_value(&plan->values->items[i]);
    for (size_t i = 0; i < tensord_length(plan->steps); i++)
        draw_step(&plan->steps->items[i], i);
    puts("}");
}

static td_status shapes_of(td_cli *cli, td_cli_inputs inputs, tensord_value *shapes) {
    tensord_entry *entries = td_cli_alloc(cli, inputs.count, sizeof *entries);
    tensord_value *sizes = td_cli_alloc(cli, inputs.count, TENSORD_MAX_RANK * sizeof *sizes);
    if (!entries || !sizes)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (const td_cli_input *input = inputs.items; input < inputs.items + inputs.count; input++) {
        if (!input->has_shape)
            continue;
        entries[count++] =
            (tensord_entry){input->name, tensord_list(sizes, (size_t)input->tensor.rank)};
        for (int axis = 0; axis < input->tensor.rank; axis++)
            *sizes++ = tensord_integer(input->tensor.shape[axis]);
    }
    *shapes = tensord_map(entries, count);
    return TD_OK;
}

td_status td_command_explain(td_cli *cli) {
    td_cli_model model;
    td_cli_inputs inputs;
    tensord_value shapes;
    const tensord_value *result;
    TD_TRY(td_cli_model_open(cli, &model));
    TD_TRY(td_cli_inputs_read(cli, &model, &inputs));
    TD_TRY(shapes_of(cli, inputs, &shapes));
    TD_TRY(td_cli_call(cli, "graph.explain",
                       TENSORD_MAP({"graph", tensord_string(model.name)}, {"shapes", shapes}),
                       &result));
    if (cli->options.json)
        return td_json_write(cli, result, NULL);
    plan_view plan = {tensord_get(result, "steps"), tensord_get(result, "values")};
    if (cli->options.dot)
        draw(&plan);
    else
        print_table(&plan, result);
    return TD_OK;
}
