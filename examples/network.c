// Trains a small network through normkit's forward and backward calls, at two batch sizes.
//
// BatchNorm takes its statistics across the batch, so in a batch of two it leaves each unit little
// but a sign. LayerNorm takes them within each sample, and does not mind.
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include <normkit.h>

enum { INPUTS = 2, UNITS = 32, TINY_BATCH = 2, BATCH = 64, SAMPLES = 1 << 16, TEST_BATCHES = 16 };
static const double EPS = 1e-5;

// A linear layer, the norm, ReLU, and a linear layer with one output.
typedef struct {
    bool batch_norm;
    float first[UNITS][INPUTS], offset[UNITS], weight[UNITS], bias[UNITS], last[UNITS];
    float running_mean[UNITS], running_var[UNITS];
} network;

// What forward leaves for backward. The norm turns x into y.
typedef struct {
    int size;
    float input[BATCH][INPUTS], x[BATCH][UNITS], y[BATCH][UNITS], error[BATCH];
} batch;

#define VECTOR(data) NORMKIT_TENSOR(NORMKIT_F32, data, UNITS)
#define MATRIX(data, rows) NORMKIT_TENSOR(NORMKIT_F32, data, rows, UNITS)

static float noise(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) * 0x1p-23F - 1;
}

static void check(normkit_status status) {
    if (status != NORMKIT_OK) {
        puts(normkit_last_error());
        exit(1);
    }
}

// Draws points in a square, and returns the mean squared error in predicting a wave over it.
static float forward(network *net, batch *b, bool training) {
    for (int i = 0; i < b->size; i++) {
        const float u = b->input[i][0] = noise(), v = b->input[i][1] = noise();
        b->error[i] = -sinf(3 * u) * cosf(2 * v);
        for (int j = 0; j < UNITS; j++)
            b->x[i][j] = net->first[j][0] * u + net->first[j][1] * v + net->offset[j];
    }

    normkit_forward_args args = normkit_make_forward_args(EPS);
    args.x = MATRIX(b->x, b->size);
    args.y = MATRIX(b->y, b->size);
    args.weight = VECTOR(net->weight);
    args.bias = VECTOR(net->bias);
    if (net->batch_norm) {
        args.running_mean = VECTOR(net->running_mean);
        args.running_var = VECTOR(net->running_var);
        args.momentum = 0.01;
        args.flags = training ? 0 : NORMKIT_INFERENCE;
    }
    check((net->batch_norm ? normkit_batch_norm : normkit_layer_norm)(NULL, &args));

    float loss = 0;
    for (int i = 0; i < b->size; i++) {
        for (int j = 0; j < UNITS; j++)
            b->error[i] += net->last[j] * fmaxf(b->y[i][j], 0);
        loss += b->error[i] * b->error[i];
    }
    return loss / (float)b->size;
}

// A step down the gradient. It is a sum over the batch, so a sample counts the same at any size.
static void backward(network *net, const batch *b, float rate) {
    float dy[BATCH][UNITS], dx[BATCH][UNITS], dweight[UNITS], dbias[UNITS];
    for (int i = 0; i < b->size; i++)
        for (int j = 0; j < UNITS; j++)
            dy[i][j] = b->y[i][j] > 0 ? b->error[i] * net->last[j] : 0;

    // Given no mean and rstd from forward, it measures them again.
    normkit_backward_args args = normkit_make_backward_args(EPS);
    args.x = MATRIX(b->x, b->size);
    args.dy = MATRIX(dy, b->size);
    args.dx = MATRIX(dx, b->size);
    args.weight = VECTOR(net->weight);
    args.dweight = VECTOR(dweight);
    args.dbias = VECTOR(dbias);
    check(
        (net->batch_norm ? normkit_batch_norm_backward : normkit_layer_norm_backward)(NULL, &args));

    for (int j = 0; j < UNITS; j++) {
        net->weight[j] -= rate * dweight[j];
        net->bias[j] -= rate * dbias[j];
        for (int i = 0; i < b->size; i++) {
            net->last[j] -= rate * b->error[i] * fmaxf(b->y[i][j], 0);
            net->offset[j] -= rate * dx[i][j];
            for (int k = 0; k < INPUTS; k++)
                net->first[j][k] -= rate * dx[i][j] * b->input[i][k];
        }
    }
}

static float test_loss(network *net) {
    batch b = {.size = BATCH};
    float loss = 0;
    for (int i = 0; i < TEST_BATCHES; i++)
        loss += forward(net, &b, false) / TEST_BATCHES;
    return loss;
}

// Prints the loss before and after training, and returns the share of it that is left.
static float train(bool batch_norm, int size) {
    network net = {.batch_norm = batch_norm};
    for (int j = 0; j < UNITS; j++) {
        for (int k = 0; k < INPUTS; k++)
            net.first[j][k] = noise();
        net.offset[j] = noise();
        net.bias[j] = noise();
        net.weight[j] = net.running_var[j] = 1;
    }
    const float before = test_loss(&net);
    batch b = {.size = size};
    for (int seen = 0; seen < SAMPLES; seen += size) {
        forward(&net, &b, true);
        backward(&net, &b, 0.003F * (1 - (float)seen / SAMPLES));
    }
    const float after = test_loss(&net);
    printf("%s, batches of %2d: the loss goes from %.3f to %.4f\n",
           batch_norm ? "BatchNorm" : "LayerNorm", size, before, after);
    return after / before;
}

int main(void) {
    const float layer = train(false, BATCH), tiny_layer = train(false, TINY_BATCH);
    const float across = train(true, BATCH), tiny_across = train(true, TINY_BATCH);
    const bool learned = layer < 0.1F && tiny_layer < 0.1F && across < 0.1F;
    return learned && tiny_across > 3 * across ? 0 : 1;
}
