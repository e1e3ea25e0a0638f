/* Drops element-wise ops that change nothing, and fuses the others:
 *
 *     x + 0, x * 1, a Cast to the same dtype and so on  ->  x
 *     Add(Expand(x), y), where y has the full shape     ->  Add(x, y)
 *     Relu(Add(Mul(a, b), c))                           ->  Elementwise(a, b, c)
 *
 * An Elementwise node holds a chain of instructions (compute/ops/common/elementwise.h), and goes
 * over memory once. Fusion starts from a chain's last op, and grows a cluster backwards over
 * producers that only the cluster reads, while the chain has room. It then gives each result a
 * register. */
#include "compute/ops/common/elementwise.h"
#include "compute/graph/builder/driver.h"
#include "compute/graph/detector/pattern.h"

#include <string.h>
#include <sys/queue.h>

enum { OP, RESULT, EXPAND, EXPANDED };

static int64_t count_of(const td_value *value) {
    return td_shape_count(&value->shape);
}

static bool equals(const td_value *value, double wanted) {
    double scalar;
    return td_is_scalar(value, &scalar) && scalar == wanted;
}

/* The operand that a Where with a constant condition always picks, or NULL. */
static td_value *always_picked(const td_node *node) {
    const td_tensor *condition = node->inputs[0]->constant;
    if (!condition || node->inputs[0]->traced || !td_host_can_read(condition) ||
        td_tensor_count(condition) == 0)
        return NULL;
    bool first = *(const uint8_t *)condition->data;
    bool varies = memchr(condition->data, !first, td_tensor_bytes(condition)) != NULL;
    return varies ? NULL : node->inputs[first ? 1 : 2];
}

/* The operand that the result equals, apart from broadcasting, or NULL. Adding 0 counts, although
 * it can change the sign of a zero. */
static td_value *passed_through(const td_node *node) {
    td_value *const *inputs = node->inputs;
    if (td_node_is(node, "Cast"))
        return inputs[0]->dtype == node->outputs[0]->dtype ? inputs[0] : NULL;
    if (td_node_is(node, "Where"))
        return always_picked(node);
    double neutral =
        td_node_is(node, "Add") || td_node_is(node, "Sub") || td_node_is(node, "Or") ? 0 : 1;
    if (equals(inputs[1], neutral))
        return inputs[0];
    return (node->op->flags & TD_OP_COMMUTATIVE) && equals(inputs[0], neutral) ? inputs[1] : NULL;
}

static bool changes_nothing(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return passed_through(node) != NULL;
}

static bool drop(td_builder *builder, const td_bound *match) {
    td_value *result = match[RESULT].value;
    td_value_replace(result,
                     td_broadcast_to(builder, passed_through(match[OP].node), result->shape));
    return true;
}

static bool broadcasts_freely(const td_node *node, const td_pattern_node *self) {
    (void)self;
    return td_op_is_elementwise(node->op) && !((const td_elementwise *)node->op->details)->shape;
}

/* The op's inputs, with the Expand's own in the place of its result. */
static void unexpanded_inputs(const td_bound *match, td_value **inputs) {
    const td_node *node = match[OP].node;
    for (size_t i = 0; i < node->input_count; i++)
        inputs[i] = node->inputs[i] == match[EXPANDED].value ? match[EXPAND].node->inputs[0]
                                                             : node->inputs[i];
}

static bool others_give_the_shape(const td_bound *match) {
    td_value *inputs[3];
    unexpanded_inputs(match, inputs);
    td_shape shape = {0};
    td_error unused;
    for (size_t i = 0; i < match[OP].node->input_count; i++)
        if (td_shape_broadcast(&shape, &inputs[i]->shape, &shape, &unused) != TD_OK)
            return false;
    return td_shape_equal(&shape, &match[RESULT].value->shape);
}

static bool skip_expand(td_builder *builder, const td_bound *match) {
    const td_node *node = match[OP].node;
    td_value *inputs[3];
    unexpanded_inputs(match, inputs);
    td_value_replace(match[RESULT].value,
                     td_emit(builder, node->op->name, node->attrs, inputs, node->input_count));
    return true;
}

/* ---- Fusion ---- */

/* A chain computes in float32, which holds these exactly. */
#define CHAIN_DTYPES (TD_HALVES | TD_ONLY(TD_FLOAT32) | TD_ONLY(TD_BOOL))

static bool is_fusable(const td_node *node) {
    if (td_node_is(node, "Quantize")) /* Its few integers are exact too. */
        return td_node_is_static(node) && node->inputs[0]->dtype == TD_FLOAT32;
    if (!td_op_is_elementwise(node->op) || td_node_is(node, "Elementwise") ||
        !td_node_is_static(node) || !td_dtype_in(node->outputs[0]->dtype, CHAIN_DTYPES))
        return false;
    return td_dtype_in(node->inputs[node->op->dtype_slot]->dtype, CHAIN_DTYPES) ||
           node->outputs[0]->dtype == TD_FLOAT32;
}

/* Whether a reader's chain could compute the value without storing it. One that is broadcast would
 * be computed many times, and a cast to anything but float32 is done only by storing. */
static bool can_join(const td_value *value, const td_node *reader) {
    const td_node *node = value ? value->producer : NULL;
    return node && !value->is_output && is_fusable(node) &&
           count_of(value) == count_of(reader->outputs[0]) &&
           (value->dtype == TD_FLOAT32 || !td_node_is(node, "Cast"));
}

static bool may_end_chain(const td_node *node, const td_pattern_node *self) {
    (void)self;
    if (!is_fusable(node))
        return false;
    const td_value *result = node->outputs[0];
    const td_node *reader = result->use_count == 1 ? result->uses[0].node : NULL;
    return !reader || !is_fusable(reader) || !can_join(result, reader);
}

typedef struct {
    const td_node *nodes[TD_CHAIN_LENGTH]; /* readers before producers */
    int length;
    td_value *inputs[TD_CHAIN_INPUTS + 3];
    int input_count;
} cluster;

static int index_of_node(const cluster *self, const td_node *node) {
    for (int i = 0; i < self->length; i++)
        if (self->nodes[i] == node)
            return i;
    return -1;
}

static int index_of_input(const cluster *self, const td_value *value) {
    for (int i = 0; i < self->input_count; i++)
        if (self->inputs[i] == value)
            return i;
    return -1;
}

static void add_node(cluster *self, const td_node *node) {
    self->nodes[self->length++] = node;
    for (size_t i = 0; i < node->input_count; i++)
        if (node->inputs[i] && index_of_input(self, node->inputs[i]) < 0)
            self->inputs[self->input_count++] = node->inputs[i];
}

/* The index of an input that only the cluster reads and that it could compute, or -1. */
static int find_fusable_input(const cluster *self) {
    for (int i = self->input_count - 1; i >= 0; i--) {
        const td_value *input = self->inputs[i];
        size_t inside = 0;
        while (inside < input->use_count && index_of_node(self, input->uses[inside].node) >= 0)
            inside++;
        if (inside == input->use_count && can_join(input, self->nodes[0]))
            return i;
    }
    return -1;
}

static cluster grow_from(const td_node *last) {
    cluster self = {0};
    add_node(&self, last);
    while (self.length < TD_CHAIN_LENGTH) {
        int place = find_fusable_input(&self);
        if (place < 0)
            break;
        cluster larger = self;
        larger.input_count--;
        larger.inputs[place] = larger.inputs[larger.input_count];
        add_node(&larger, self.inputs[place]->producer);
        if (larger.input_count > TD_CHAIN_INPUTS)
            break;
        self = larger;
    }
    return self;
}

/* Reuses a register after its value's last reader, so that few are in the cache at once. */
static void compile_chain(const cluster *self, td_chain *chain) {
    int registers[TD_CHAIN_LENGTH] = {0};
    size_t reads_left[TD_CHAIN_REGISTERS] = {0};
    chain->length = 0;
    for (int place = self->length - 1; place >= 0; place--) {
        const td_node *node = self->nodes[place];
        int sources[3] = {0};
        for (size_t i = 0; i < node->input_count; i++) {
            if (!node->inputs[i])
                continue;
            int made_at = index_of_node(self, node->inputs[i]->producer);
            if (made_at < 0) {
                sources[i] = index_of_input(self, node->inputs[i]);
            } else {
                sources[i] = registers[made_at];
                reads_left[sources[i]]--;
            }
        }
        td_instruction *next = &chain->code[chain->length++];
        *next = td_instruction_of(node);
        for (size_t i = 0; i < TD_COUNT_OF(next->operands); i++)
            next->operands[i] = sources[next->operands[i]];
        while (reads_left[next->result] > 0)
            next->result++;
        registers[place] = next->result;
        reads_left[next->result] = node->outputs[0]->use_count;
    }
}

typedef struct pending {
    const td_node *last;
    SLIST_ENTRY(pending) link;
} pending;

/* Fuses the chain that ends at the matched op. An input that it had no room for ends another chain,
 * which is fused here too, since leaving each to the next sweep would take many sweeps. */
static bool fuse_chains(td_builder *builder, const td_bound *match) {
    bool changed = false;
    pending first = {match[OP].node};
    SLIST_HEAD(, pending) todo = SLIST_HEAD_INITIALIZER(todo);
    SLIST_INSERT_HEAD(&todo, &first, link);
    while (!SLIST_EMPTY(&todo)) {
        const td_node *last = SLIST_FIRST(&todo)->last;
        SLIST_REMOVE_HEAD(&todo, link);
        cluster self = grow_from(last);
        if (self.length < 2)
            continue;
        td_chain chain;
        compile_chain(&self, &chain);
        td_builder_emit_for(builder, last, builder->fusion);
        td_value_replace(last->outputs[0], td_emit_chain(builder, &chain, last->outputs[0]->dtype,
                                                         self.inputs, (size_t)self.input_count));
        changed = true;
        for (int i = 0; i < self.input_count; i++) {
            const td_value *input = self.inputs[i];
            if (input->use_count != 1 || input->replacement || !can_join(input, last))
                continue;
            pending *more = td_build_alloc(builder, 1, sizeof *more);
            more->last = input->producer;
            SLIST_INSERT_HEAD(&todo, more, link);
        }
    }
    return changed;
}

#define WITH_RESULT(names, predicate)                                                              \
    [OP] = {TD_OP_NODE, TD_ROLE_INTERMEDIATE, names, predicate}, [RESULT] = {TD_VALUE_NODE,        \
                                                                             TD_ROLE_OUTPUT}

static const td_pattern patterns[] = {
    {"identity", TD_SIMPLIFY, -1, .handle = drop,
     .nodes = {WITH_RESULT("Add|Sub|Mul|Div|Pow|And|Or|Cast|Where", changes_nothing)},
     .edges = {{OP, RESULT, 0}}},
    {"needless expand", TD_SIMPLIFY, -1, .accept = others_give_the_shape, .handle = skip_expand,
     .nodes =
         {WITH_RESULT(NULL, broadcasts_freely), [EXPAND] = {TD_OP_NODE, TD_ROLE_INPUT, "Expand"},
          [EXPANDED] = {TD_VALUE_NODE, TD_ROLE_INPUT}},
     .edges = {{EXPAND, EXPANDED, 0}, {EXPANDED, OP, TD_ANY_PORT}, {OP, RESULT, 0}}},
    /* After the epilogues of products and convolutions have taken what they can. */
    {"element-wise chain", TD_FUSE, 100, .handle = fuse_chains,
     .nodes = {WITH_RESULT(NULL, may_end_chain)}, .edges = {{OP, RESULT, 0}}},
};
TD_REGISTER_PATTERNS(patterns);
