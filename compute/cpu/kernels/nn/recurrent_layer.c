/* RecurrentLayer (compute/ops/recurrent/recurrent.h), a chunk of steps at a time. One product
 * projects the chunk's inputs. Each step is then a product of the hidden states with R, whose sums
 * go straight from the nearest caches through the cell's formulas.
 *
 * The workers share a layer in one of two ways, which give the same bits:
 *
 *   by sequences   If R fits in a core's own cache, a tile takes some sequences of one direction
 *                  through a whole chunk, and waits for no other.
 *   by units       Otherwise, or with too few sequences, a tile takes some hidden units through one
 *                  step. Each core then keeps to its own part of R.
 *
 * A sequence that is shorter than the rest keeps its state through the steps that it lacks. */
#include "compute/core/kernel.h"

#include "compute/core/rounding.h"
#include "compute/cpu/kernels/nn/layer_weights.h"
#include "compute/cpu/vector/cells.h"

#include <inttypes.h>
#include <string.h>

enum {
    MOST_ROWS = 64,   /* sequences in a tile */
    MOST_UNITS = 512, /* whose sums a tile holds at once */
    FEW_UNITS = 128,  /* the same, if R is far larger than the cache */
    /* Panels do not end where gates do, so a gate's sums may begin and end with others. */
    GATE_STRIDE = MOST_UNITS + (2 * TD_PANEL_WIDTH),
    SUMS_STRIDE = (TD_LSTM * GATE_STRIDE) + TD_PANEL_WIDTH,
    CHUNK_ROWS = 384,
    COLUMN_UNIT = 4 * TD_PANEL_WIDTH, /* the widest microkernel's */
    /* With fewer sequences than this, a step takes as long as reading R does. */
    BUSY_ROWS = 4,
};
_Static_assert(TD_LAYER_SCRATCH_BYTES + (sizeof(float) * MOST_ROWS * SUMS_STRIDE) <=
                   TD_SCRATCH_BYTES,
               "a tile's sums fit");

/* In bytes of one direction's weights. */
#define CACHED_WEIGHTS ((size_t)1100 << 10)
#define FEW_WEIGHTS ((size_t)200 << 10) /* too few to be worth sharing a step */

/* In multiply-adds. */
#define LEAST_TILE_WORK 500000
#define MOST_TILE_WORK 60000000

typedef struct {
    td_cell_rule rules[2];
    bool quantized;
} layer_state;

typedef struct {
    td_isa isa;
    int threads;
    const td_cell_rule *rules;
    int64_t steps, directions, batch, size, features, width;
    td_layer_weights w[2], r[2];
    const float *x, *peepholes;
    const int64_t *lengths;
    float *y, *cells;

    /* In the workspace. States have a row for each direction and sequence, and `hidden` has those
     * before an even step and an odd one. The other two have `chunk` times as many rows. */
    float *hidden[2], *reset;
    float *projected, *gathered;
    int64_t chunk, state_stride, projected_stride;

    int64_t first_step, step_count; /* the chunk at hand */
} layer;

/* Some sequences of one direction. */
typedef struct {
    int64_t direction, first, count;
} sequences;

/* What a tile works on. The inputs of `band`, which includes `rows`, were projected together. */
typedef struct {
    const layer *layer;
    sequences rows, band;
    int64_t step;
    bool resets; /* it is the first half of a step of a GRU that resets first */
} task;

static int64_t time_of(const layer *l, int64_t direction, int64_t step) {
    return l->rules[direction].backwards ? l->steps - 1 - step : step;
}

static int64_t chunk_start(const layer *l, int64_t direction) {
    return TD_MIN(time_of(l, direction, l->first_step),
                  time_of(l, direction, l->first_step + l->step_count - 1));
}

static int64_t state_row(const layer *l, sequences some) {
    return (some.direction * l->batch) + some.first;
}

/* A band's rows are in the order of time, and then of its sequences. */
static float *projected_rows(const layer *l, sequences band) {
    return l->projected + (state_row(l, band) * l->chunk * l->projected_stride);
}

/* ---- Projecting the inputs ---- */

static td_layer_product projection_of(const layer *l, sequences band) {
    return (td_layer_product){
        .weights = &l->w[band.direction],
        .a = l->x + (((chunk_start(l, band.direction) * l->batch) + band.first) * l->features),
        .rows = l->step_count * band.count,
        .a_stride = l->features,
        .c_stride = l->projected_stride,
        .is_cold = true,
        .parts = {{0, l->width, projected_rows(l, band)}},
        .part_count = 1};
}

static void project_alone(const layer *l, sequences band, void *scratch) {
    td_layer_product product = projection_of(l, band);
    if (band.count < l->batch) {
        const int64_t run = band.count * l->features;
        float *rows = l->gathered + (state_row(l, band) * l->chunk * l->features);
        for (int64_t i = 0; i < l->step_count; i++)
            memcpy(rows + (i * run), product.a + (i * l->batch * l->features),
                   (size_t)run * sizeof *rows);
        product.a = rows;
    }
    td_layer_multiply(l->isa, &product, scratch);
}

typedef struct {
    td_isa isa;
    td_layer_product whole;
    int64_t rows, columns, row_tiles; /* the first two of one tile */
} projection;

static void project_tile(void *context, int64_t tile, void *scratch) {
    const projection *all = context;
    td_layer_product product = all->whole;
    td_layer_columns *part = &product.parts[0];
    const int64_t top = tile % all->row_tiles * all->rows;
    product.rows = TD_MIN(all->rows, product.rows - top);
    product.a += top * product.a_stride;
    part->first = tile / all->row_tiles * all->columns;
    part->end = TD_MIN(part->end, part->first + all->columns);
    part->c += (top * product.c_stride) + part->first;
    td_layer_multiply(all->isa, &product, scratch);
}

static td_status project_together(td_job *job, const layer *l, int64_t direction) {
    projection all = {l->isa, projection_of(l, (sequences){direction, 0, l->batch})};
    all.rows = td_even_part(all.whole.rows, CHUNK_ROWS / 2, 1);
    all.row_tiles = td_divide_up(all.whole.rows, all.rows);
    const int64_t column_work = TD_MAX(all.rows, 2 * BUSY_ROWS) * l->features;
    int64_t columns = td_divide_up(l->width, (int64_t)2 * l->threads);
    columns = TD_MIN(TD_MAX(columns, LEAST_TILE_WORK / column_work), MOST_TILE_WORK / column_work);
    all.columns = td_round_up(TD_MAX(columns, 1), COLUMN_UNIT);
    return td_parallel(job, all.row_tiles * td_divide_up(l->width, all.columns), project_tile,
                       &all);
}

/* ---- One step of some units of some sequences ---- */

/* Multiplies `states` by the weights of units [first, end) of some gates, into `sums`. Notes in
 * `units` where each gate's begin for the first sequence. */
static void multiply_gates(const task *t, const float *states, td_set gates, int64_t first,
                           td_cell_units *units, void *scratch) {
    const layer *l = t->layer;
    float *sums = (float *)((char *)scratch + TD_LAYER_SCRATCH_BYTES);
    td_layer_product product = {.weights = &l->r[t->rows.direction],
                                .a = states + (state_row(l, t->rows) * l->state_stride),
                                .rows = t->rows.count,
                                .a_stride = l->state_stride,
                                .c_stride = SUMS_STRIDE};
    product.is_cold = product.weights->bytes > CACHED_WEIGHTS && product.rows > BUSY_ROWS;
    const int64_t count = l->rules->cell;
    if (units->count == l->size && gates == TD_ONLY(count) - 1) {
        product.parts[product.part_count++] = (td_layer_columns){0, l->width, sums};
        for (int64_t gate = 0; gate < count; gate++)
            units->recurrent[gate] = sums + (gate * l->size);
        gates = 0;
    }
    for (int64_t i = 0; i < count; i++) {
        const int64_t gate = t->step % 2 ? count - 1 - i : i, column = (gate * l->size) + first;
        if (!(gates & TD_ONLY(gate)))
            continue;
        const int64_t end = TD_MIN(td_round_up(column + units->count, TD_PANEL_WIDTH), l->width);
        product.parts[product.part_count++] = (td_layer_columns){column - (column % TD_PANEL_WIDTH),
                                                                 end, sums + (gate * GATE_STRIDE)};
        units->recurrent[gate] = sums + (gate * GATE_STRIDE) + (column % TD_PANEL_WIDTH);
    }
    td_layer_multiply(l->isa, &product, scratch);
}

static void multiply_states(const task *t, int64_t first, td_cell_units *units, void *scratch) {
    const layer *l = t->layer;
    const float *before = l->hidden[t->step % 2];
    if (!l->rules->resets_first) {
        multiply_gates(t, before, TD_ONLY(l->rules->cell) - 1, first, units, scratch);
    } else if (t->resets) {
        multiply_gates(t, before, TD_ONLY(TD_RESET_GATE), first, units, scratch);
    } else {
        multiply_gates(t, before, TD_ONLY(TD_UPDATE_GATE), first, units, scratch);
        multiply_gates(t, l->reset, TD_ONLY(TD_HIDDEN_GATE), first, units, scratch);
    }
}

/* Points `units` at those of one sequence, from `first` on. */
static void locate(const task *t, int64_t sequence, int64_t first, td_cell_units *units) {
    const layer *l = t->layer;
    const int64_t direction = t->rows.direction, row = (direction * l->batch) + sequence;
    const int64_t time = time_of(l, direction, t->step) - chunk_start(l, direction);
    const int64_t in_band = (time * t->band.count) + sequence - t->band.first;
    const int64_t in_states = (row * l->state_stride) + first;
    units->projected = projected_rows(l, t->band) + (in_band * l->projected_stride) + first;
    units->peepholes = l->peepholes ? l->peepholes + (direction * 3 * l->size) + first : NULL;
    units->hidden_before = l->hidden[t->step % 2] + in_states;
    units->hidden = (t->resets ? l->reset : l->hidden[1 - (t->step % 2)]) + in_states;
    units->cell_before = units->cell = l->cells ? l->cells + (row * l->size) + first : NULL;
}

static void finish_sequence(const task *t, int64_t sequence, int64_t first,
                            const td_cell_units *units) {
    const layer *l = t->layer;
    const int64_t direction = t->rows.direction, time = time_of(l, direction, t->step);
    const size_t bytes = (size_t)units->count * sizeof(float);
    float *y = l->y + (((((time * l->directions) + direction) * l->batch) + sequence) * l->size);
    if (t->resets) {
        td_cells(l->isa)->reset(&l->rules[direction], units);
    } else if (l->lengths && time >= l->lengths[sequence]) {
        memcpy(units->hidden, units->hidden_before, bytes);
        memset(y + first, 0, bytes);
    } else {
        td_cells(l->isa)->forward(&l->rules[direction], units);
        memcpy(y + first, units->hidden, bytes);
    }
}

/* Every other step goes through R backwards, and so starts with the part that is still cached. */
static void step_units(const task *t, int64_t first, int64_t end, void *scratch) {
    const bool is_large = t->layer->r->bytes > 2 * CACHED_WEIGHTS;
    const int64_t block = td_even_part(end - first, is_large ? FEW_UNITS : MOST_UNITS, COLUMN_UNIT);
    const int64_t blocks = td_divide_up(end - first, block);
    for (int64_t i = 0; i < blocks; i++) {
        const int64_t start = first + ((t->step % 2 ? blocks - 1 - i : i) * block);
        td_cell_units units = {.count = TD_MIN(block, end - start), .size = t->layer->size};
        multiply_states(t, start, &units, scratch);
        for (int64_t row = t->rows.first; row < t->rows.first + t->rows.count; row++) {
            locate(t, row, start, &units);
            finish_sequence(t, row, start, &units);
            for (int gate = 0; gate < TD_LSTM; gate++)
                units.recurrent[gate] =
                    units.recurrent[gate] ? units.recurrent[gate] + SUMS_STRIDE : NULL;
        }
    }
}

/* ---- Sharing the work ---- */

typedef struct {
    task task; /* when sharing by units */
    const layer *layer;
    int64_t rows, row_tiles, units; /* the first and last of one tile */
    bool tiles_project;
} tiling;

static sequences rows_of_tile(const tiling *tiles, int64_t direction, int64_t tile) {
    const int64_t first = tile % tiles->row_tiles * tiles->rows;
    return (sequences){direction, first, TD_MIN(tiles->rows, tiles->layer->batch - first)};
}

static void run_sequences(void *context, int64_t tile, void *scratch) {
    const tiling *tiles = context;
    const layer *l = tiles->layer;
    task t = {l, rows_of_tile(tiles, tile / tiles->row_tiles, tile)};
    t.band = tiles->tiles_project ? t.rows : (sequences){t.rows.direction, 0, l->batch};
    if (tiles->tiles_project)
        project_alone(l, t.band, scratch);
    for (t.step = l->first_step; t.step < l->first_step + l->step_count; t.step++)
        for (int half = l->rules->resets_first ? 0 : 1; half < 2; half++) {
            t.resets = half == 0;
            step_units(&t, 0, l->size, scratch);
        }
}

static bool next_chunk(layer *l) {
    l->first_step += l->step_count;
    l->step_count = TD_MIN(l->chunk, l->steps - l->first_step);
    return l->step_count > 0;
}

static int64_t sequences_per_tile(const layer *l) {
    const int64_t share = td_divide_up(l->batch, td_divide_up(l->threads, l->directions));
    return td_even_part(l->batch, TD_MIN(share, MOST_ROWS), 1);
}

static bool occupies_all_threads(const layer *l) {
    return l->directions * l->batch >= l->threads;
}

static td_status share_sequences(td_job *job, layer *l) {
    tiling tiles = {.layer = l, .rows = sequences_per_tile(l)};
    tiles.row_tiles = td_divide_up(l->batch, tiles.rows);
    tiles.tiles_project = occupies_all_threads(l) && l->w->bytes <= 4 * CACHED_WEIGHTS;
    while (next_chunk(l)) {
        TD_TRY(td_job_poll(job));
        for (int64_t direction = 0; direction < l->directions && !tiles.tiles_project; direction++)
            TD_TRY(project_together(job, l, direction));
        TD_TRY(td_parallel(job, l->directions * tiles.row_tiles, run_sequences, &tiles));
    }
    return TD_OK;
}

static void run_units(void *context, int64_t tile, void *scratch) {
    const tiling *tiles = context;
    task t = tiles->task;
    t.rows = rows_of_tile(tiles, t.band.direction, tile);
    const int64_t first = tile / tiles->row_tiles * tiles->units;
    step_units(&t, first, TD_MIN(first + tiles->units, t.layer->size), scratch);
}

static td_status share_units(td_job *job, layer l, int64_t direction) {
    tiling tiles = {{&l, .band = {direction, 0, l.batch}}, &l, td_even_part(l.batch, MOST_ROWS, 1)};
    tiles.row_tiles = td_divide_up(l.batch, tiles.rows);
    const int64_t unit_work = TD_MAX(tiles.rows, 2 * BUSY_ROWS) * l.width;
    const int64_t parts =
        td_round_up(td_divide_up(l.size, 1 + (MOST_TILE_WORK / unit_work)), l.threads);
    tiles.units = td_round_up(td_divide_up(l.size, parts), TD_PANEL_WIDTH);
    const int64_t count = tiles.row_tiles * td_divide_up(l.size, tiles.units);
    task *t = &tiles.task;
    while (next_chunk(&l)) {
        TD_TRY(project_together(job, &l, direction));
        for (t->step = l.first_step; t->step < l.first_step + l.step_count; t->step++)
            for (int half = l.rules->resets_first ? 0 : 1; half < 2; half++) {
                t->resets = half == 0;
                TD_TRY(td_job_poll(job));
                TD_TRY(td_parallel(job, count, run_units, &tiles));
            }
    }
    return TD_OK;
}

static bool suits_sharing_sequences(const layer *l) {
    if (l->r->bytes <= FEW_WEIGHTS)
        return true;
    if (!occupies_all_threads(l))
        return false;
    const int64_t rows = sequences_per_tile(l);
    if (l->r->bytes <= CACHED_WEIGHTS)
        return rows >= BUSY_ROWS || l->directions >= l->threads;
    /* With enough rows, the next cache delivers R as fast as it is used. */
    return l->r->bytes <= 2 * CACHED_WEIGHTS && rows >= (int64_t)4 * BUSY_ROWS;
}

/* ---- The kernel ---- */

static td_status prepare_layer(td_call *call, void *memory) {
    layer_state *state = memory;
    state->quantized = td_attr_int(call->attrs, "quantized");
    for (int64_t i = 0; i < td_input(call, TD_LAYER_R)->shape.sizes[0]; i++)
        state->rules[i] =
            td_cell_rule_of(call->attrs, i, td_input(call, TD_LAYER_PEEPHOLES) != NULL);
    return TD_OK;
}

static td_format weights_format(td_call *call, size_t input) {
    if (input != TD_LAYER_W && input != TD_LAYER_R)
        return TD_PLAIN;
    return td_layer_weights_format(call, input, td_attr_int(call->attrs, "quantized"));
}

static layer measure(td_call *call) {
    const layer_state *state = call->state;
    const td_shape x = td_input(call, TD_LAYER_X)->shape;
    const td_shape states = td_input(call, TD_LAYER_HIDDEN)->shape;
    layer l = {.rules = state->rules,
               .steps = x.sizes[0],
               .directions = states.sizes[0],
               .batch = x.sizes[1],
               .size = states.sizes[2],
               .features = x.sizes[2],
               .width = state->rules->cell * states.sizes[2]};
    l.chunk = td_even_part(l.steps, td_divide_up(CHUNK_ROWS, TD_MAX(l.batch, 2)), 1);
    l.state_stride = td_round_up_to_odd(l.size, TD_PANEL_WIDTH);
    l.projected_stride = td_round_up_to_odd(l.width, TD_PANEL_WIDTH);
    return l;
}

static size_t own_workspace(const layer *l) {
    const int64_t row = (3 * l->state_stride) + (l->chunk * (l->projected_stride + l->features));
    return (size_t)td_round_up(l->directions * l->batch * row, TD_PANEL_WIDTH) * sizeof(float);
}

static size_t layer_workspace(td_call *call) {
    const layer_state *state = call->state;
    const layer l = measure(call);
    return own_workspace(&l) + td_layer_weights_workspace(call, TD_LAYER_W, state->quantized) +
           td_layer_weights_workspace(call, TD_LAYER_R, state->quantized);
}

static td_status bind_operands(td_call *call, layer *l) {
    const bool quantized = ((const layer_state *)call->state)->quantized;
    const int64_t rows = l->directions * l->batch;
    l->isa = td_job_isa(call->job);
    l->threads = td_pool_threads(call->job->pool);
    l->x = td_input(call, TD_LAYER_X)->data;
    l->lengths = td_input_data(call, TD_LAYER_LENGTHS);
    l->peepholes = td_input_data(call, TD_LAYER_PEEPHOLES);
    l->y = td_output(call, 0)->data;
    l->cells = l->rules->cell == TD_LSTM ? td_output(call, 2)->data : NULL;
    l->hidden[0] = call->workspace;
    l->hidden[1] = l->hidden[0] + (rows * l->state_stride);
    l->reset = l->hidden[1] + (rows * l->state_stride);
    l->projected = l->reset + (rows * l->state_stride);
    l->gathered = l->projected + (rows * l->chunk * l->projected_stride);
    char *room = (char *)call->workspace + own_workspace(l);
    TD_TRY(td_layer_weights_open(call, TD_LAYER_W, quantized, room, l->w));
    room += td_layer_weights_workspace(call, TD_LAYER_W, quantized);
    return td_layer_weights_open(call, TD_LAYER_R, quantized, room, l->r);
}

/* Copies states, or zeros for a sequence of no steps. */
static void copy_states(const layer *l, float *to, int64_t to_stride, const float *from,
                        int64_t from_stride) {
    const size_t bytes = (size_t)l->size * sizeof *to;
    for (int64_t row = 0; row < l->directions * l->batch; row++)
        if (l->lengths && l->lengths[row % l->batch] == 0)
            memset(to + (row * to_stride), 0, bytes);
        else
            memcpy(to + (row * to_stride), from + (row * from_stride), bytes);
}

static td_status run_layer(td_call *call) {
    layer l = measure(call);
    TD_TRY(bind_operands(call, &l));
    for (int64_t i = 0; l.lengths && i < l.batch; i++)
        if (l.lengths[i] < 0 || l.lengths[i] > l.steps)
            return TD_REFUSE(call, "a length of %" PRId64 " is out of range for %" PRId64 " steps",
                             l.lengths[i], l.steps);
    copy_states(&l, l.hidden[0], l.state_stride, td_input(call, TD_LAYER_HIDDEN)->data, l.size);
    if (l.cells)
        copy_states(&l, l.cells, l.size, td_input(call, TD_LAYER_CELL)->data, l.size);
    if (suits_sharing_sequences(&l))
        TD_TRY(share_sequences(call->job, &l));
    else
        for (int64_t direction = 0; direction < l.directions; direction++)
            TD_TRY(share_units(call->job, l, direction));
    copy_states(&l, td_output(call, 1)->data, l.size, l.hidden[l.steps % 2], l.state_stride);
    return TD_OK;
}

/* Its reference is the unrolled layer. */
static const td_kernel kernels[] = {
    {"RecurrentLayer", TD_ONLY(TD_FLOAT32), run_layer, .supports = td_layer_weights_are_supported,
     .format = weights_format, TD_PREPARE(prepare_layer, layer_state),
     .workspace = layer_workspace},
};
TD_REGISTER_KERNELS(kernels);
