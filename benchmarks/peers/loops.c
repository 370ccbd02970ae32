/* liquid-dsp's equalizers driven one sample at a time, and straightforward C implementations.
 * Each writes a decision for every sample. `tx_points` is NULL for decision-directed adaptation. */
#include <complex.h>
#include <liquid/liquid.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { FROZEN, ADAPTING, BLIND };

/* Return the index of the level nearest to `y`, of `levels` values that are `spacing` apart and centered on zero. */
static inline int slice_level(float y, int levels, float spacing) {
    return (int)fminf(fmaxf(y / spacing + levels / 2.0f, 0), levels - 1);
}
#define SLICE_rrrf(y) slice_level(y, levels, spacing)
#define SLICE_cccf(y) (slice_level(crealf(y), levels, spacing) * levels + slice_level(cimagf(y), levels, spacing))

#define DRIVE(NAME, KIND, T, BLIND_STEP)                                                                            \
    void NAME##_##KIND##_run(const T *samples, const T *tx_points, long count, T *initial, int taps,                \
                             float step, int mode, const T *points, int levels, float spacing, int *symbols) {      \
        NAME##_##KIND q = NAME##_##KIND##_create(initial, taps);                                                    \
        NAME##_##KIND##_set_bw(q, step);                                                                            \
        for (long n = 0; n < count; n++) {                                                                          \
            T y;                                                                                                    \
            NAME##_##KIND##_push(q, samples[n]);                                                                    \
            NAME##_##KIND##_execute(q, &y);                                                                         \
            symbols[n] = SLICE_##KIND(y);                                                                           \
            if (mode == ADAPTING) NAME##_##KIND##_step(q, tx_points ? tx_points[n] : points[symbols[n]], y);        \
            if (mode == BLIND) BLIND_STEP;                                                                          \
        }                                                                                                           \
        NAME##_##KIND##_destroy(q);                                                                                 \
    }
DRIVE(eqlms, rrrf, float, eqlms_rrrf_step_blind(q, y))
DRIVE(eqlms, cccf, float complex, eqlms_cccf_step_blind(q, y))
DRIVE(eqrls, rrrf, float, (void)0)
DRIVE(eqrls, cccf, float complex, (void)0)

void plain_rrrf_run(const float *samples, const float *tx_points, long count, float *initial, int taps, float step,
                    int mode, const float *points, int levels, float spacing, int *symbols) {
    float w[taps];
    memcpy(w, initial, sizeof w);
    for (long n = taps - 1; n < count; n++) {
        const float *x = samples + n - taps + 1;
        float y = 0, energy = 1e-9f;
        for (int i = 0; i < taps; i++) y += w[i] * x[i], energy += x[i] * x[i];
        symbols[n] = SLICE_rrrf(y);
        float gain = step * ((tx_points ? tx_points[n] : points[symbols[n]]) - y) / energy;
        for (int i = 0; i < taps; i++) w[i] += gain * x[i];
    }
}

/* Binary BCJR in the probability domain, in frames of 4,096. A pattern's most significant bit is its oldest. */
void run_plain_bcjr(const float *samples, long count, const float *means, int states, float variance, float *llr) {
    enum { FRAME_LENGTH = 4096 };
    float *gamma = malloc(sizeof(float) * FRAME_LENGTH * 2 * states);
    float *alpha = malloc(sizeof(float) * (FRAME_LENGTH + 1) * states);
    float beta[states], previous_beta[states];
    for (long start = 0; start + FRAME_LENGTH <= count; start += FRAME_LENGTH) {
        for (int s = 0; s < states; s++) alpha[s] = beta[s] = 1;
        for (int t = 0; t < FRAME_LENGTH; t++) {
            float *g = gamma + 2 * states * t, *from = alpha + states * t, *to = from + states, sum = 0;
            for (int p = 0; p < 2 * states; p++) {
                float error = samples[start + t] - means[p];
                g[p] = expf(fmaxf(error * error / (-2 * variance), -30));
            }
            for (int s = 0; s < states; s++) sum += to[s] = from[s / 2] * g[s] + from[(s + states) / 2] * g[s + states];
            for (int s = 0; s < states; s++) to[s] = to[s] / sum + 1e-20f;
        }
        for (int t = FRAME_LENGTH - 1; t >= 0; t--) {
            float *g = gamma + 2 * states * t, *from = alpha + states * t, zero = 1e-30f, one = 1e-30f, sum = 0;
            for (int s = 0; s < states; s++) {
                float a = g[2 * s] * beta[2 * s & (states - 1)], b = g[2 * s + 1] * beta[(2 * s + 1) & (states - 1)];
                zero += from[s] * a, one += from[s] * b, sum += previous_beta[s] = a + b;
            }
            for (int s = 0; s < states; s++) beta[s] = previous_beta[s] / sum + 1e-20f;
            llr[start + t] = logf(zero / one);
        }
    }
    free(gamma), free(alpha);
}
