/* op.list and op.describe. */
#include "compute/autograd/backward_rule.h"
#include "compute/core/kernel.h"
#include "protocol/msgpack/encode.h"
#include "server/rpc/method.h"

#include <string.h>

static const char *const attr_types[] = {
    [TD_ATTR_INT] = "int",       [TD_ATTR_FLOAT] = "float",   [TD_ATTR_STRING] = "string",
    [TD_ATTR_INTS] = "ints",     [TD_ATTR_FLOATS] = "floats", [TD_ATTR_STRINGS] = "strings",
    [TD_ATTR_TENSOR] = "tensor", [TD_ATTR_GRAPH] = "graph",
};

static const char *const attr_ranges[] = {
    [TD_POSITIVE] = "above 0", [TD_NOT_NEGATIVE] = "0 or more", [TD_FLAG] = "0 or 1"};

static td_status op_list(td_request *request) {
    size_t count = 0;
    const td_op *const *ops = td_op_list(&count);
    td_nest list = td_write_list(td_key(&request->reply, "ops"));
    for (size_t i = 0; i < count; i++)
        if (!(ops[i]->flags & TD_OP_INTERNAL))
            td_write_string(&request->reply, ops[i]->name);
    td_write_end(&request->reply, list);
    return TD_OK;
}

static void write_dtypes(td_writer *reply, td_set dtypes) {
    td_nest list = td_write_list(td_key(reply, "dtypes"));
    for (td_dtype dtype = TD_NO_DTYPE + 1; dtype < TD_DTYPE_COUNT; dtype++)
        if (td_dtype_in(dtype, dtypes ? dtypes : TD_ALL_DTYPES))
            td_write_string(reply, td_dtype_name(dtype));
    td_write_end(reply, list);
}

static void write_slots(td_writer *reply, const td_op *op, const td_slot *slots) {
    td_nest list = td_write_list(reply);
    for (const td_slot *slot = slots; slot < slots + td_slot_count(slots); slot++) {
        bool follows = slot->dtypes == 0 && (slot->flags & TD_SAME_DTYPE);
        td_nest map = td_write_map(reply);
        td_write_string(td_key(reply, "name"), slot->name);
        write_dtypes(reply, follows ? op->inputs[op->dtype_slot].dtypes : slot->dtypes);
        td_write_boolean(td_key(reply, "optional"), slot->flags & TD_OPTIONAL);
        td_write_boolean(td_key(reply, "variadic"), slot->flags & TD_VARIADIC);
        if (slot->kinds) {
            td_nest kinds = td_write_list(td_key(reply, "kinds"));
            for (td_kind kind = TD_DENSE; kind <= TD_ARRAY; kind++)
                if (slot->kinds & TD_ONLY(kind))
                    td_write_string(reply, td_kind_name(kind));
            td_write_end(reply, kinds);
        }
        td_write_end(reply, map);
    }
    td_write_end(reply, list);
}

static void write_choices(td_writer *reply, const char *choices) {
    td_nest list = td_write_list(td_key(reply, "choices"));
    while (*choices) {
        size_t length = strcspn(choices, "|");
        td_write_object(reply, &(td_object){TD_OBJECT_STRING, (uint32_t)length, .bytes = choices});
        choices += length;
        if (*choices == '|')
            choices++;
    }
    td_write_end(reply, list);
}

static void write_attrs(td_writer *reply, const td_attr_spec *specs) {
    td_nest list = td_write_list(reply);
    for (const td_attr_spec *spec = specs; spec < specs + TD_MAX_ATTRS && spec->attr.name; spec++) {
        td_nest map = td_write_map(reply);
        td_write_string(td_key(reply, "name"), spec->attr.name);
        td_write_string(td_key(reply, "type"), attr_types[spec->attr.type]);
        td_write_boolean(td_key(reply, "required"), spec->presence == TD_REQUIRED);
        if (spec->presence == TD_DEFAULTED)
            td_encode_attr(td_key(reply, "default"), &spec->attr);
        if (spec->range != TD_ANY_NUMBER)
            td_write_string(td_key(reply, "range"), attr_ranges[spec->range]);
        if (spec->choices)
            write_choices(reply, spec->choices);
        td_write_end(reply, map);
    }
    td_write_end(reply, list);
}

static void write_kernels(td_writer *reply, const td_op *op) {
    size_t count = 0;
    const td_kernel *const *kernels = td_kernel_list(op, &count);
    td_nest list = td_write_list(reply);
    for (size_t i = 0; i < count; i++) {
        td_nest map = td_write_map(reply);
        td_write_string(td_key(reply, "device"), kernels[i]->backend == TD_CPU ? "cpu" : "cuda");
        td_write_string(td_key(reply, "name"),
                        kernels[i]->variant ? kernels[i]->variant : "default");
        write_dtypes(reply, kernels[i]->dtypes);
        td_write_end(reply, map);
    }
    td_write_end(reply, list);
}

/* An op that expands has the gradient of what it expands to. */
static bool has_gradient(const td_op *op) {
    if (op->gradient || !op->expand)
        return op->gradient || td_backward_rule_of(op);
    for (size_t i = 0; i < TD_MAX_ATTRS; i++)
        if (op->attrs[i].attr.type == TD_ATTR_GRAPH)
            return true;
    for (const td_slot *slot = op->inputs; slot < op->inputs + td_slot_count(op->inputs); slot++)
        if ((slot->dtypes == 0 || (slot->dtypes & TD_FLOATS)) &&
            !(slot->flags & (TD_NO_GRADIENT | TD_SHAPE_ONLY | TD_SIZING)))
            return !(op->flags & TD_OP_ZERO_GRADIENT);
    return false;
}

static td_status op_describe(td_request *request) {
    const char *name = td_get_string(request->arguments, "op", NULL);
    const td_op *op = td_op_find(name);
    if (!op || (op->flags & TD_OP_INTERNAL))
        return TD_FAIL(request->error, TD_NOT_FOUND, "there is no op \"%.200s\"; op.list has them",
                       name);
    td_writer *reply = &request->reply;
    td_write_string(td_key(reply, "op"), op->name);
    write_slots(td_key(reply, "inputs"), op, op->inputs);
    write_slots(td_key(reply, "outputs"), op, op->outputs);
    write_attrs(td_key(reply, "attrs"), op->attrs);
    write_kernels(td_key(reply, "kernels"), op);
    td_write_boolean(td_key(reply, "expands"), op->expand != NULL);
    td_write_boolean(td_key(reply, "gradient"), has_gradient(op));
    return TD_OK;
}

static const td_method methods[] = {
    {"op.list", op_list, TD_LOOP_FIRST},
    {"op.describe", op_describe, TD_LOOP_FIRST,
     .arguments = {{"op", TD_FIELD_STRING, .required = true}}},
};
TD_REGISTER_METHODS(methods);
