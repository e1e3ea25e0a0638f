#include "protocol/graph_desc.h"

const char *td_mark_kind_name(td_mark_kind kind) {
    static const char *const names[TD_MARK_KIND_COUNT] = {
        [TD_MARK_PARAMETER] = "parameter", [TD_MARK_BUFFER] = "buffer",
        [TD_MARK_CONSTANT] = "constant",   [TD_MARK_UNKNOWN] = "unknown",
        [TD_MARK_ALIAS] = "alias",         [TD_MARK_UNUSED] = "unused",
        [TD_MARK_ADDED] = "added",         [TD_MARK_TRANSPOSE] = "transpose",
        [TD_MARK_LOST] = "lost",           [TD_MARK_ORIGIN] = "origin",
        [TD_MARK_FROZEN] = "frozen",
    };
    return names[kind];
}
