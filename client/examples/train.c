/* Trains a small network to tell the points inside a circle from those outside it.
 *
 *     cc train.c $(pkg-config --cflags --libs tensord) -o train && ./train 127.0.0.1:7464 */
#include <tensord.h>

#include <err.h>
#include <stdio.h>
#include <stdlib.h>

enum { HIDDEN = 32, CLASSES = 2, BATCH = 128, STEPS = 400 };

static tensord_client *client;

static tensord_value *call(const char *method, tensord_value arguments) {
    tensord_value *result;
    tensord_status status = tensord_call(client, method, arguments, &result);
    if (status != TENSORD_OK)
        errx(1, "%s: %s: %s", method, tensord_status_name(status), tensord_message(client));
    return result;
}

static void fill_randomly(float *numbers, int count) {
    for (int i = 0; i < count; i++)
        numbers[i] = (float)((2 * drand48()) - 1);
}

static void draw_batch(float points[BATCH][2], int64_t labels[BATCH]) {
    for (int i = 0; i < BATCH; i++) {
        fill_randomly(points[i], 2);
        labels[i] = (points[i][0] * points[i][0]) + (points[i][1] * points[i][1]) < 0.6F;
    }
}

#define TEXT tensord_string
#define NODE(output, op, ...)                                                                      \
    TENSORD_MAP({"op", TEXT(op)}, {"inputs", TENSORD_LIST(__VA_ARGS__)},                           \
                {"outputs", TENSORD_LIST(TEXT(output))})

static void load_network(void) {
    static float w1[2 * HIDDEN], b1[HIDDEN], w2[HIDDEN * CLASSES], b2[CLASSES];
    fill_randomly(w1, 2 * HIDDEN);
    fill_randomly(b1, HIDDEN);
    fill_randomly(w2, HIDDEN * CLASSES);

    tensord_value input = TENSORD_MAP({"name", TEXT("points")}, {"dtype", TEXT("float32")},
                                      {"shape", TENSORD_LIST(TEXT("batch"), tensord_integer(2))});
    tensord_value nodes =
        TENSORD_LIST(NODE("sum", "Gemm", TEXT("points"), TEXT("w1"), TEXT("b1")),
                     NODE("hidden", "Relu", TEXT("sum")),
                     NODE("logits", "Gemm", TEXT("hidden"), TEXT("w2"), TEXT("b2")));
    tensord_value variables =
        TENSORD_MAP({"w1", TENSORD_DENSE(TENSORD_FLOAT32, w1, 2, HIDDEN)},
                    {"b1", TENSORD_DENSE(TENSORD_FLOAT32, b1, HIDDEN)},
                    {"w2", TENSORD_DENSE(TENSORD_FLOAT32, w2, HIDDEN, CLASSES)},
                    {"b2", TENSORD_DENSE(TENSORD_FLOAT32, b2, CLASSES)});
    tensord_value graph =
        TENSORD_MAP({"inputs", TENSORD_LIST(input)}, {"nodes", nodes},
                    {"outputs", TENSORD_LIST(TEXT("logits"))}, {"variables", variables});
    tensord_free(call("graph.load", TENSORD_MAP({"name", TEXT("network")}, {"graph", graph})));
}

static void train(void) {
    tensord_value loss = TENSORD_MAP({"kind", TEXT("cross_entropy")}, {"output", TEXT("logits")});
    tensord_value optimizer = TENSORD_MAP({"kind", TEXT("adam")}, {"lr", tensord_real(0.02)});
    tensord_free(
        call("train.create", TENSORD_MAP({"name", TEXT("trainer")}, {"graph", TEXT("network")},
                                         {"loss", loss}, {"optimizer", optimizer})));
    float points[BATCH][2];
    int64_t labels[BATCH];
    tensord_value feeds = TENSORD_MAP({"points", TENSORD_DENSE(TENSORD_FLOAT32, points, BATCH, 2)},
                                      {"target", TENSORD_DENSE(TENSORD_INT64, labels, BATCH)});
    for (int step = 1; step <= STEPS; step++) {
        draw_batch(points, labels);
        tensord_value *result =
            call("graph.run", TENSORD_MAP({"graph", TEXT("trainer")}, {"feeds", feeds}));
        if (step == 1 || step % 100 == 0)
            printf("step %3d: loss %.4f\n", step,
                   tensord_as_number(tensord_get(tensord_get(result, "outputs"), "loss")));
        tensord_free(result);
    }
}

static void evaluate(void) {
    float points[BATCH][2];
    int64_t labels[BATCH];
    draw_batch(points, labels);
    tensord_value feeds = TENSORD_MAP({"points", TENSORD_DENSE(TENSORD_FLOAT32, points, BATCH, 2)});
    tensord_value *result =
        call("graph.run",
             TENSORD_MAP({"graph", TEXT("trainer")}, {"feeds", feeds}, {"mode", TEXT("eval")}));
    const float *logits =
        tensord_as_tensor(tensord_get(tensord_get(result, "outputs"), "logits"))->data;
    int right = 0;
    for (int i = 0; i < BATCH; i++, logits += CLASSES)
        right += (logits[1] > logits[0]) == labels[i];
    printf("%d of %d new points are classified correctly\n", right, BATCH);
    tensord_free(result);
}

int main(int argc, char **argv) {
    tensord_options options = {.address = argc > 1 ? argv[1] : NULL,
                               .token = getenv("TENSORD_TOKEN")};
    if (tensord_connect(&options, &client) != TENSORD_OK)
        errx(1, "%s", tensord_message(client));
    load_network();
    train();
    evaluate();
    tensord_close(client);
    return 0;
}
