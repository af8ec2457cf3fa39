/* Reading a tap for a drafter; see kernels/tap.h. */
#include "daemon/backend/cpu/state.h"

struct tap_job {
    const struct tap_rows *tap;
    const float *norm;
};

static void apply_joint_norm(const struct tap_job *job, int64_t row, float *out) {
    const struct joint_norm *joint = &job->tap->joint;
    float before = joint->first_col ? joint->squares[row] : 0, squares = before;
    for (int i = 0; i < job->tap->width; i++) squares += out[i] * out[i];
    float factor = 1 / joint_rms(joint, squares), change = joint_rms(joint, before) * factor;
    for (int i = 0; i < job->tap->width; i++) out[i] *= job->norm[joint->first_col + i] * factor;
    for (int i = 0; joint->first_col && i < joint->feature_width; i++)
        joint->features[row * joint->feature_width + i] *= change;
    joint->squares[row] = squares;
}

static void tap_task(void *context, struct task task) {
    const struct tap_job *job = context;
    for (int64_t row = task.first; row < task.end; row++) {
        float *out = job->tap->out + row * job->tap->width;
        for (int i = 0; i < job->tap->width; i++) out[i] = tap_mean(job->tap, row, i);
        if (job->norm) apply_joint_norm(job, row, out);
    }
}

void cpu_read_tap(struct backend *backend, const struct tap_rows *tap, const struct weight *norm) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, tap->rows, tap->width, tap_task, &(struct tap_job){tap, cpu_vector(cpu, norm)});
}
