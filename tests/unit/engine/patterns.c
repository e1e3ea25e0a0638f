#include "compute/graph/detector/pattern.h"
#include "compute/graph/loader/load.h"
#include "tests/unit/engine/support.h"

#include <stdio.h>

static td_loaded_root loaded;
static td_arena arena;
static td_matches matches;

static void unload(void) {
    td_loaded_root_clear(&loaded);
    td_arena_clear(&arena);
    close_job();
}

TestSuite(patterns, .init = open_job, .fini = unload);

static void load(const td_node_desc *nodes, size_t count, const char *output) {
    td_graph_desc desc = {.inputs = (td_port[]){{"x"}, {"y"}},
                          .input_count = 2,
                          .outputs = &(td_port){output},
                          .output_count = 1,
                          .nodes = nodes,
                          .node_count = count};
    ASSERT_OK(td_graph_load(&job, &desc, &(td_load_options){0}, &loaded));
}

#define LOAD(output, ...)                                                                          \
    load((td_node_desc[]){__VA_ARGS__}, TD_COUNT_OF(((td_node_desc[]){__VA_ARGS__})), output)

static void load_five_ops(void) {
    LOAD("end", {"Neg", "op1", NAMES("x"), NAMES("var1")},
         {"Split", "op2", NAMES("var1"), NAMES("var2", "var3")},
         {"Neg", "op3", NAMES("var2"), NAMES("var4")},
         {"Neg", "op4", NAMES("var2"), NAMES("aside")},
         {"Sub", "op5", NAMES("var3", "var4"), NAMES("end")});
}

static size_t count_matches(const td_pattern *pattern) {
    ASSERT_OK(td_pattern_match(&job, pattern, &loaded.graph, &arena, &matches));
    return matches.count;
}

static bool op_is_named(const td_node *node, const td_pattern_node *self) {
    return strstr(self->details, node->name) != NULL;
}

static bool value_is_named(const td_value *value, const td_pattern_node *self) {
    return strcmp(self->details, value->name) == 0;
}

#define ANY TD_ANY_PORT

static td_pattern two_hops(td_role ops, td_role value) {
    return (td_pattern){.nodes = {{TD_OP_NODE, ops, .op_is = op_is_named, .details = "op2 op3"},
                                  {TD_VALUE_NODE, value},
                                  {TD_OP_NODE, ops}},
                        .edges = {{0, 1, ANY}, {1, 2, ANY}}};
}

Test(patterns, a_pattern_holds_just_its_nodes_and_edges_in_order) {
    td_pattern one = {.nodes = {{TD_OP_NODE}}};
    cr_assert(td_pattern_node_count(&one) == 1 && td_pattern_edge_count(&one) == 0);
    td_pattern two = {.nodes = {{TD_OP_NODE}, {TD_VALUE_NODE}}, .edges = {{0, 1, ANY}}};
    cr_assert(td_pattern_node_count(&two) == 2 && td_pattern_edge_count(&two) == 1);
    cr_assert(!td_pattern_accepts_op(&two.nodes[0], NULL));
    cr_assert(!td_pattern_accepts_value(&two.nodes[1], NULL));
}

Test(patterns, nodes_picked_by_name_match_once) {
    load_five_ops();
    td_pattern pattern = {.nodes = {{TD_OP_NODE, .op_is = op_is_named, .details = "op2"},
                                    {TD_VALUE_NODE, .value_is = value_is_named, .details = "var2"},
                                    {TD_OP_NODE, .op_is = op_is_named, .details = "op3"}},
                          .edges = {{0, 1, ANY}, {1, 2, ANY}}};
    for (int id = 0; id < 3; id++)
        cr_assert_eq(count_matches(&(td_pattern){.nodes = {pattern.nodes[id]}}), 1);
    cr_assert_eq(count_matches(&pattern), 1);
}

Test(patterns, the_earliest_of_overlapping_matches_wins) {
    load_five_ops();
    td_pattern pattern = two_hops(TD_ROLE_NONE, TD_ROLE_NONE);
    cr_assert_eq(count_matches(&pattern), 1);
    cr_assert_eq(matches.before_overlaps, 4);
    cr_assert_str_eq(matches.bound[0].node->name, "op2");
    cr_assert_str_eq(matches.bound[1].value->name, "var2");
    cr_assert_str_eq(matches.bound[2].node->name, "op3");
}

Test(patterns, matches_may_share_inputs) {
    load_five_ops();
    td_pattern pattern = two_hops(TD_ROLE_INPUT, TD_ROLE_INPUT);
    cr_assert_eq(count_matches(&pattern), 4);
}

Test(patterns, an_intermediate_with_a_second_reader_does_not_match) {
    load_five_ops();
    td_pattern pattern = two_hops(TD_ROLE_INPUT, TD_ROLE_INTERMEDIATE);
    cr_assert_eq(count_matches(&pattern), 2);
    cr_assert_str_eq(matches.bound[1].value->name, "var3");
    cr_assert_str_eq(matches.bound[4].value->name, "var4");
}

static const td_pattern double_negation = {.nodes = {{TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Neg"},
                                                     {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},
                                                     {TD_OP_NODE, TD_ROLE_NONE, "Neg"}},
                                           .edges = {{0, 1, 0}, {1, 2, 0}}};

Test(patterns, an_output_is_no_intermediate) {
    LOAD("a", {"Neg", "first", NAMES("x"), NAMES("a")}, {"Neg", "second", NAMES("a"), NAMES("b")});
    cr_assert_eq(count_matches(&double_negation), 0);
}

Test(patterns, a_value_that_a_subgraph_reads_is_no_intermediate) {
    td_graph_desc branch = {.outputs = &(td_port){"a"}, .output_count = 1};
    LOAD("c", {"Neg", "first", NAMES("x"), NAMES("a")}, {"Neg", "second", NAMES("a"), NAMES("b")},
         {"If", "choice", NAMES("y"), NAMES("c"),
          TD_ATTRS({"then_branch", TD_ATTR_GRAPH, .graph = &branch},
                   {"else_branch", TD_ATTR_GRAPH, .graph = &branch})});
    cr_assert_eq(count_matches(&double_negation), 0);
}

Test(patterns, intermediates_that_would_contract_to_a_cycle_do_not_match) {
    load_five_ops();
    td_pattern pattern = {.nodes = {{TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Split"},
                                    {TD_VALUE_NODE, TD_ROLE_OUTPUT},
                                    {TD_VALUE_NODE, TD_ROLE_INTERMEDIATE},
                                    {TD_OP_NODE, TD_ROLE_INTERMEDIATE, "Sub"},
                                    {TD_VALUE_NODE, TD_ROLE_OUTPUT}},
                          .edges = {{0, 1, 0}, {0, 2, 1}, {2, 3, 0}, {3, 4, 0}}};
    cr_assert_eq(count_matches(&pattern), 0);
    pattern.nodes[3].role = TD_ROLE_OUTPUT;
    cr_assert_eq(count_matches(&pattern), 1);
}

static td_pattern binary(td_role inputs, const char *first) {
    return (td_pattern){
        .nodes = {{TD_VALUE_NODE, inputs, .value_is = value_is_named, .details = first},
                  {TD_VALUE_NODE, inputs},
                  {TD_OP_NODE}},
        .edges = {{0, 2, 0}, {1, 2, 1}}};
}

Test(patterns, two_inputs_may_bind_one_value) {
    LOAD("a", {"Add", "twice", NAMES("x", "x"), NAMES("a")});
    td_pattern inputs = binary(TD_ROLE_INPUT, "x"), plain = binary(TD_ROLE_NONE, "x");
    cr_assert_eq(count_matches(&inputs), 1);
    cr_assert_eq(matches.before_overlaps, 1);
    cr_assert_eq(count_matches(&plain), 0);
}

Test(patterns, only_commutative_ops_match_either_way_round) {
    LOAD("a", {"Add", "sum", NAMES("x", "y"), NAMES("a")},
         {"Sub", "difference", NAMES("x", "y"), NAMES("b")});
    td_pattern pattern = binary(TD_ROLE_INPUT, "y");
    cr_assert_eq(count_matches(&pattern), 1);
    cr_assert_str_eq(matches.bound[2].node->name, "sum");
    cr_assert_str_eq(matches.bound[1].value->name, "x");
}

#define LONG 100000

static void load_long(bool chained) {
    static char names[LONG][24];
    static const char *list[LONG + 1] = {"x"};
    static td_node_desc nodes[LONG];
    for (size_t i = 0; i < LONG; i++) {
        snprintf(names[i], sizeof names[i], "v%zu", i);
        list[i + 1] = names[i];
        nodes[i] =
            (td_node_desc){"Neg", NULL, {&list[chained ? i : 0], NULL, 1}, {&list[i + 1], NULL, 1}};
    }
    load(nodes, LONG, names[LONG - 1]);
}

Test(patterns, a_long_graph_is_searched_within_a_budget_that_is_linear) {
    load_long(true);
    cr_assert_eq(count_matches(&double_negation), LONG / 2);
}

static bool never(const td_bound *match) {
    (void)match;
    return false;
}

Test(patterns, a_quadratic_search_runs_out_of_budget) {
    load_long(false);
    td_pattern siblings = {.nodes = {{TD_VALUE_NODE}, {TD_OP_NODE}, {TD_OP_NODE}},
                           .edges = {{0, 1, ANY}, {0, 2, ANY}},
                           .accept = never};
    ASSERT_FAILS(td_pattern_match(&job, &siblings, &loaded.graph, &arena, &matches),
                 TD_RESOURCE_EXHAUSTED, "budget");
}
