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

/* The steps of generation come without their values. Returns how many steps are fused. */
static size_t print_steps(const plan_view *plan) {
    static const char *const columns[] = {"op", "kernel", "device", "fusion"};
    int widths[TD_COUNT_OF(columns)];
    fputs("step  ", stdout);
    for (size_t c = 0; c < TD_COUNT_OF(columns); c++) {
        widths[c] = column_width(plan, columns[c]);
        printf("%-*s  ", widths[c], columns[c]);
    }
    puts(plan->values ? "values" : "");

    size_t count = tensord_length(plan->steps), fused = 0;
    for (size_t i = 0; i < count; i++) {
        const tensord_value *step = &plan->steps->items[i];
        fused += *td_text_at(step, "fusion") != '\0';
        printf("%4zu  ", i);
        for (size_t c = 0; c < TD_COUNT_OF(columns); c++)
            td_print_gap(stdout, td_print_text(stdout, td_text_at(step, columns[c])), widths[c]);
        if (plan->values) {
            print_operands(plan, tensord_get(step, "inputs"), false);
            fputs(" -> ", stdout);
            print_operands(plan, tensord_get(step, "outputs"), true);
        }
        putchar('\n');
    }
    return fused;
}

static void print_generation(const plan_view *plan, const tensord_value *result) {
    printf("a vocabulary of %ld tokens", id_of(tensord_get(result, "vocabulary")));
    if (tensord_get(result, "positions"))
        printf(", and %ld positions", id_of(tensord_get(result, "positions")));
    fputs("\n\n", stdout);
    if (tensord_get(result, "runs_alone")) {
        fputs("each generation runs alone, and slowly: ", stdout);
        td_print_text(stdout, td_text_at(result, "runs_alone"));
        putchar('\n');
        return;
    }
    size_t fused = print_steps(plan);
    printf("\n%zu steps, %zu of them fused, and ", tensord_length(plan->steps), fused);
    td_print_bytes(stdout, tensord_as_number(tensord_get(result, "bytes_per_token")));
    puts(" of cache for each token");
}

static void print_table(const plan_view *plan, const tensord_value *result) {
    print_inputs(plan);
    size_t fused = print_steps(plan);
    printf("\n%zu steps, %zu of them fused, in an arena of ", tensord_length(plan->steps), fused);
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

td_status td_command_explain(td_cli *cli) {
    td_cli_model model;
    td_cli_inputs inputs;
    tensord_value shapes;
    const tensord_value *result;
    TD_TRY(td_cli_model_open(cli, &model));
    TD_TRY(td_cli_inputs_read(cli, &model, &inputs));
    if (cli->options.generate)
        td_cli_keep_given(&inputs);
    TD_TRY(td_cli_shapes(cli, inputs, &shapes));
    TD_TRY(td_cli_call(
        cli, "graph.explain",
        TENSORD_MAP({"graph", tensord_string(model.name)}, {"shapes", shapes},
                    {"generate", cli->options.generate ? tensord_boolean(true) : tensord_nil()}),
        &result));
    if (cli->options.json)
        return td_json_write(cli, result, NULL);
    plan_view plan = {tensord_get(result, "steps"), tensord_get(result, "values")};
    if (cli->options.dot)
        draw(&plan);
    else if (cli->options.generate)
        print_generation(&plan, result);
    else
        print_table(&plan, result);
    return TD_OK;
}
