/* The price of each entry point of the kernels: the operations and bytes that its operands call for. A price is worked
 * out as the kernel begins, so it may read positions and routing in device memory. A dry run skips what is priced here.
 * Any other kernel runs, costs a launch, and is named in the report. */
#include "kernels/cuda/block_draft.h"
#include "kernels/cuda/expert_cache.h"
#include "kernels/cuda/expert_rounds.h"
#include "kernels/cuda/gated_residual.h"
#include "kernels/cuda/half_rows.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ragged.h"
#include "tests/emulator/clock/dry_rows.h"
#include "tests/emulator/clock/routing.h"
#include "tests/emulator/clock/turns.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/sparse.h"

#include <algorithm>

extern "C" {
#include "kernels/formats/panel.h"
}

using namespace emulator;

namespace {

constexpr double FLOAT = 4, HALF = 2;
constexpr int64_t SMALL_MESSAGE_FLOATS = 16384; /* these are moved by the real kernels, even in a dry run */

/* For a kernel that is bound by VRAM. */
std::function<Demand()> moving(double bytes) {
    return [=] { return Demand{bytes}; };
}

struct Round {
    int pairs = 0, experts = 0;
};

Round count_round(const gpu_choices &choices) {
    Round round;
    std::vector<int> uses(choices.expert_count);
    for (int64_t token = 0; token < choices.tokens; token++)
        for (int place = 0; place < choices.top_k; place++) uses.at(choices.chosen[token * choices.stride + place])++;
    for (int expert = 0; expert < choices.expert_count; expert++) {
        if (!uses[expert] || choices.experts[expert].round != choices.round) continue;
        round.pairs += uses[expert];
        round.experts++;
    }
    return round;
}

/* What gpu_group last sorted into each `row_of`, so that the kernels after it need not count again. */
std::map<const int32_t *, Round> grouped;

Round round_of(const gpu_choices &choices, const int32_t *row_of) {
    return row_of ? grouped.at(row_of) : count_round(choices);
}

Demand matmul_work(const gpu_matmul &m) {
    Round round = m.choices.experts ? round_of(m.choices, m.groups.row_of) : Round{m.tokens * m.heads, m.heads};
    Demand work{HALF * round.pairs * m.cols};
    for (const gpu_target *target = m.target; target < m.target + m.targets; target++) {
        work.vram_bytes += static_cast<double>(round.experts * matrix_bytes(target->type, target->rows, m.cols));
        work.vram_bytes += FLOAT * round.pairs * target->rows * (m.add ? 2 : 1);
        work.gemm_operations += 2.0 * round.pairs * target->rows * m.cols;
    }
    return work;
}

/* The part of a token's pages that a kernel reads in pinned RAM. `layer` is an address in frame 0. */
double share_in_ram(const gpu_step &step, int token, const uint8_t *layer) {
    const page_map &map = step.page_map;
    if (!map.places || !layer || in_device_space(reinterpret_cast<uintptr_t>(layer) + map.slot_offset)) return 0;
    const int32_t *pages = step.pages + step.first_page[token];
    int count = step.position[token] / LIST_PAGE + 1;
    return static_cast<double>(std::count_if(pages, pages + count, [&](int page) { return map.places[page] < 0; })) /
           count;
}

/* A sequence's keys are read once, however many of its tokens attend to them. */
Demand attention_work(const gpu_attention &job) {
    const gpu_heads &h = job.heads;
    int key = h.latent_dim ? h.latent_dim + h.rope_dims : h.key_dim, value = h.latent_dim ? h.latent_dim : h.value_dim;
    double scores = 0, rows = 0, in_ram = 0;
    for (int token = 0; token < job.runs * job.run_tokens; token++) {
        int position = h.step.position[token], keys = job.window ? std::min(position + 1, job.window) : position + 1;
        if (job.lists.row_bytes) keys = list_max_length(&job.lists, position);
        scores += keys;
        if ((token + 1) % job.run_tokens) continue;
        rows += keys;
        const uint8_t *paged = job.lists.row_bytes && !job.lists.block ? job.lists.entries : h.cache;
        in_ram += (keys - list_recent(&job.lists, position)) * share_in_ram(h.step, token, paged);
    }
    int row_bytes = cache_row_bytes(h.cache_type, h.latent_dim || h.compressed ? key : key + value);
    Demand work{rows * h.kv_heads * row_bytes + FLOAT * job.runs * job.run_tokens * h.heads * (key + value)};
    work.attention_operations = 2 * scores * h.heads * (key + value);
    work.to_gpu_bytes = in_ram * h.kv_heads * row_bytes;
    return work;
}

/* The experts that gpu_fetch_misses reads. */
std::vector<int> fetched_misses(const gpu_miss_fetch &job) {
    const gpu_choices &c = job.choices;
    std::vector<int> misses;
    for (int pair = 0; pair < c.tokens * c.top_k; pair++) {
        int expert = c.chosen[pair / c.top_k * c.stride + pair % c.top_k];
        if (c.experts[expert].round == GPU_EXPERT_IN_RAM && !std::count(misses.begin(), misses.end(), expert))
            misses.push_back(expert);
    }
    misses.resize(miss_share_count(job.share, static_cast<int>(misses.size())));
    return misses;
}

/* A token reads the state with its query and its key, and adds to it. */
std::function<Demand()> recurrence(const delta_shape &s, double runs, double tokens) {
    double values = 1.0 * s.value_heads * s.value_dim;
    Demand work{FLOAT * values * (2 * s.key_dim * runs + 4 * tokens), 0, 6 * values * s.key_dim * tokens};
    return [=] { return work; };
}

std::function<Demand()> crossing(int64_t words, bool to_gpu) {
    Demand work;
    (to_gpu ? work.to_gpu_bytes : work.to_host_bytes) = FLOAT * static_cast<double>(words);
    return [=] { return work; };
}

Price message_price(const float *from, float *to, int64_t count, bool to_gpu, bool add, const char *signal) {
    if (count <= SMALL_MESSAGE_FLOATS) return Price(crossing(count, to_gpu), nullptr);
    return Price(
        crossing(count, to_gpu), [=] { sparse_copy(to, 0, from, 0, add ? 0 : 4 * count, 1); }, signal);
}

} // namespace

extern "C" {

WRAPPED(void, gpu_prepare)(gpu_queue *queue, const gpu_preparation *job) {
    Price price([j = *job] {
        double bytes = FLOAT * (1 + (j.ups != nullptr) + (j.copy != nullptr)) + HALF;
        return Demand{bytes * (j.row_limit ? std::min(*j.row_limit, j.rows) : j.rows) * j.cols};
    });
    gpu_prepare(queue, job);
}

WRAPPED(void, gpu_gemv)(gpu_queue *queue, const gpu_matmul *matmul) {
    Price price([m = *matmul] { return matmul_work(m); });
    gpu_gemv(queue, matmul);
}

WRAPPED(void, gpu_gemm)(gpu_queue *queue, const gpu_matmul *matmul) {
    Price price([m = *matmul] { return matmul_work(m); });
    gpu_gemm(queue, matmul);
}

WRAPPED(void, gpu_permute_inputs)(gpu_queue *queue, gpu_matmul *matmul, int rows, bool few, const gpu_inputs *to) {
    Price price(moving(2 * HALF * rows * matmul->targets * matmul->cols));
    gpu_permute_inputs(queue, matmul, rows, few, to);
}

WRAPPED(void, gpu_router_top_k)
(gpu_queue *queue, const routing *routing, const float *logits, int parts, const float *bias,
 const gpu_choices *choices, unsigned long long *counts) {
    Price price(moving(FLOAT * choices->tokens * parts * routing->experts),
                [c = *choices, counts, layer = layer_being_routed()] {
                    made_up_routing_choose(layer, c.tokens, c.chosen, c.stride, reinterpret_cast<uint64_t *>(counts));
                });
    gpu_router_top_k(queue, routing, logits, parts, bias, choices, counts);
}

WRAPPED(void, gpu_count_pairs)(gpu_queue *queue, const gpu_choices *choices, float *pairs) {
    Price price(moving(FLOAT * choices->tokens * choices->top_k), [=, c = *choices] {
        std::fill_n(pairs, c.expert_count, 0);
        for (int64_t token = 0; token < c.tokens; token++)
            for (int place = 0; place < c.top_k; place++) pairs[c.chosen[token * c.stride + place]]++;
    });
    gpu_count_pairs(queue, choices, pairs);
}

/* It steers the kernels after it, so it runs in a dry run too. */
WRAPPED(void, gpu_assign_rounds)(gpu_queue *queue, const gpu_choices *choices, int max_pairs, gpu_expert *table) {
    Price price(moving(FLOAT * choices->tokens * choices->top_k), nullptr);
    gpu_assign_rounds(queue, choices, max_pairs, table);
}

WRAPPED(void, gpu_list_experts)(gpu_queue *queue, const gpu_expert_list *list, gpu_expert *table, int expert_count) {
    Price price(moving(1.0 * sizeof *table * expert_count), [=, l = *list] {
        std::fill_n(table, expert_count, gpu_expert{{}, -1});
        for (int slot = 0; slot < l.count; slot++) table[l.experts[slot]].round = l.first.round;
    });
    gpu_list_experts(queue, list, table, expert_count);
}

WRAPPED(void, gpu_patch_experts)(gpu_queue *queue, const gpu_table_patch *patch, gpu_expert *table) {
    Price price(moving(1.0 * sizeof *table * patch->count), [=, p = *patch] {
        for (int i = 0; i < p.count; i++) table[p.index[i]] = p.entry[i];
    });
    gpu_patch_experts(queue, patch, table);
}

WRAPPED(void, gpu_fetch_misses)(gpu_queue *queue, const gpu_miss_fetch *job) {
    auto work = [j = *job] { return crossing(j.offsets[2L * GPU_MATRICES] / 4 * fetched_misses(j).size(), true)(); };
    Price price(work, [j = *job] {
        std::copy_n(j.choices.experts, j.choices.expert_count, j.table);
        for (int expert : fetched_misses(j)) j.table[expert].round = j.choices.round;
    });
    gpu_fetch_misses(queue, job);
}

WRAPPED(void, gpu_group)(gpu_queue *queue, const gpu_choices *choices, const gpu_groups *groups) {
    auto work = [c = *choices, row_of = groups->row_of] {
        grouped[row_of] = count_round(c);
        return Demand{4 * FLOAT * c.tokens * c.top_k};
    };
    Price price(work, [g = *groups] { g.totals[0] = grouped.at(g.row_of).pairs; });
    gpu_group(queue, choices, groups);
}

WRAPPED(void, gpu_combine)
(gpu_queue *queue, const gpu_choices *choices, const int32_t *row_of, const float *outputs, int width, float scale,
 float *out, bool add) {
    Price price([=, c = *choices] {
        int pairs = round_of(c, row_of).pairs;
        return Demand{FLOAT * width * (pairs + (add ? 2 * std::min(pairs, c.tokens) : c.tokens))};
    });
    gpu_combine(queue, choices, row_of, outputs, width, scale, out, add);
}

WRAPPED(void, gpu_store_kv)(gpu_queue *queue, const gpu_storing *job) {
    auto floats = [](const gpu_head_operand &operand) { return operand.heads * operand.width; };
    Price price(moving(2 * FLOAT * job->tokens * (floats(job->queries) + floats(job->keys) + floats(job->values))));
    gpu_store_kv(queue, job);
}

WRAPPED(void, gpu_attend)(gpu_queue *queue, const gpu_attention *job) {
    Price price([j = *job] { return attention_work(j); });
    gpu_attend(queue, job);
}

WRAPPED(void, gpu_attend_bidirectional)(gpu_queue *queue, const gpu_attention *job) {
    Price price([j = *job] { return attention_work(j); });
    gpu_attend_bidirectional(queue, job);
}

WRAPPED(void, gpu_convolve_block)(gpu_queue *queue, const block_convolution *job) {
    Price price(moving(2 * FLOAT * job->rows * job->width));
    gpu_convolve_block(queue, job);
}

WRAPPED(void, gpu_attend_ragged)(gpu_queue *queue, const gpu_attention *job, gpu_ragged_runs runs) {
    Price price([j = *job, runs] {
        Demand work{};
        for (int run = 0; run < runs.runs; run++) {
            gpu_attention one = j;
            one.heads.step.position += runs.start[run] - runs.start[0];
            one.heads.step.first_page += runs.start[run] - runs.start[0];
            one.runs = 1, one.run_tokens = runs.start[run + 1] - runs.start[run];
            Demand part = attention_work(one);
            work.vram_bytes += part.vram_bytes, work.attention_operations += part.attention_operations;
            work.to_gpu_bytes += part.to_gpu_bytes;
        }
        return work;
    });
    gpu_attend_ragged(queue, job, runs);
}

/* Every head's keys and values are written once and read once. Their expansion is in FP16, as attention is. */
WRAPPED(void, gpu_attend_expanded)(gpu_queue *queue, const gpu_expanded_attention *job) {
    Price price([j = *job] {
        gpu_attention expanded = j.attention;
        gpu_heads &h = expanded.heads;
        double rows = 1.0 * h.heads * (j.position + expanded.run_tokens), latent = h.latent_dim;
        h.kv_heads = h.heads, h.value_dim = j.value_up.rows, h.latent_dim = 0, h.compressed = false;
        h.cache_type = CACHE_F16;
        Demand work = attention_work(expanded);
        work.to_gpu_bytes = attention_work(j.attention).to_gpu_bytes;
        work.vram_bytes *= 2;
        work.attention_operations += 2 * rows * latent * (h.key_dim - h.rope_dims + h.value_dim);
        return work;
    });
    gpu_attend_expanded(queue, job);
}

WRAPPED(void, gpu_finish_heads)(gpu_queue *queue, const gpu_heads *heads, float *results, int tokens) {
    Price price(moving(3 * FLOAT * tokens * heads->heads * heads->value_dim));
    gpu_finish_heads(queue, heads, results, tokens);
}

WRAPPED(void, gpu_store_compressed_kv)(gpu_queue *queue, const gpu_entries *job) {
    Price price(moving(2 * FLOAT * job->compressor.tokens * job->compressor.width));
    gpu_store_compressed_kv(queue, job);
}

WRAPPED(void, gpu_indexer_top_k)(gpu_queue *queue, const gpu_selection *job) {
    Price price([j = *job] {
        double scores = 0, keys = 0, in_ram = 0;
        for (int token = 0; token < j.tokens; token++) {
            int count = indexer_scan_count(&j.shape, j.ratio, j.step.position[token]);
            scores += count;
            if (j.shared && token + 1 < j.tokens) continue;
            keys += count;
            in_ram += count * share_in_ram(j.step, token, j.keys);
        }
        return Demand{HALF * keys * j.shape.dim + 2 * FLOAT * scores, 0, 2 * scores * j.shape.heads * j.shape.dim,
                      HALF * in_ram * j.shape.dim};
    });
    gpu_indexer_top_k(queue, job);
}

WRAPPED(void, gpu_gated_delta_net)(gpu_queue *queue, const gpu_gdn_operands *job) {
    Price price(recurrence(job->shape, job->runs, 1.0 * job->runs * job->run_tokens));
    gpu_gated_delta_net(queue, job);
}

WRAPPED(void, gpu_gated_delta_net_ragged)(gpu_queue *queue, const gpu_gdn_operands *job, gpu_ragged_runs runs) {
    Price price(recurrence(job->shape, runs.runs, runs.tokens));
    gpu_gated_delta_net_ragged(queue, job, runs);
}

WRAPPED(void, gpu_hyper_connections_pre)
(gpu_queue *queue, const gpu_hyper_connections *job, const gpu_stream_logits *logits) {
    Price price(moving(FLOAT * job->rows * job->width * (job->streams.count + 1)));
    gpu_hyper_connections_pre(queue, job, logits);
}

WRAPPED(void, gpu_hyper_connections_post)(gpu_queue *queue, const gpu_hyper_connections *job) {
    Price price(moving(FLOAT * job->rows * job->width * (2 * job->streams.count + 1)));
    gpu_hyper_connections_post(queue, job);
}

WRAPPED(void, gpu_gated_residual_read)(gpu_queue *queue, const gpu_gated_residual *job) {
    Price price(moving(FLOAT * job->rows * job->width * (2 * job->streams + 1)));
    gpu_gated_residual_read(queue, job);
}

WRAPPED(void, gpu_gated_residual_write)(gpu_queue *queue, const gpu_gated_residual *job) {
    Price price(moving(FLOAT * job->rows * job->width * (2 * job->streams + 1)));
    gpu_gated_residual_write(queue, job);
}

WRAPPED(void, gpu_add_ngrams)(gpu_queue *queue, const ngram_slice *job) {
    Price price(moving(4 * FLOAT * job->tokens * job->shape.streams * job->shape.width));
    gpu_add_ngrams(queue, job);
}

WRAPPED(void, gpu_scale)(gpu_queue *queue, float *values, const float *factor, int64_t count) {
    Price price(moving(2 * FLOAT * static_cast<double>(count)));
    gpu_scale(queue, values, factor, count);
}

WRAPPED(void, gpu_soft_cap)(gpu_queue *queue, float *values, float cap, int64_t count) {
    Price price(moving(2 * FLOAT * static_cast<double>(count)));
    gpu_soft_cap(queue, values, cap, count);
}

WRAPPED(void, gpu_embed)
(gpu_queue *queue, const gpu_target *target, int cols, const int32_t *token, int tokens, float scale) {
    Price price(moving(FLOAT * tokens * cols));
    gpu_embed(queue, target, cols, token, tokens, scale);
}

WRAPPED(void, gpu_keep_rows)(gpu_queue *queue, float *values, int width, const int32_t *rows, int count) {
    Price price(moving(2 * FLOAT * count * width));
    gpu_keep_rows(queue, values, width, rows, count);
}

WRAPPED(void, gpu_export)(gpu_queue *queue, const float *from, float *pinned, int64_t count) {
    Price price = message_price(from, pinned, count, false, false, "");
    gpu_export(queue, from, pinned, count);
}

WRAPPED(void, gpu_import)(gpu_queue *queue, const float *pinned, float *to, int64_t count, bool add) {
    Price price = message_price(pinned, to, count, true, add, "");
    gpu_import(queue, pinned, to, count, add);
}

WRAPPED(void, gpu_export_half_rows)(gpu_queue *queue, const half_rows *shape, const float *from, float *pinned) {
    Price price(crossing(shape->rows * half_rows_stride(*shape), false),
                [=, rows = *shape] { dry_pack_rows(rows, from, pinned); });
    gpu_export_half_rows(queue, shape, from, pinned);
}

WRAPPED(void, gpu_import_half_rows)
(gpu_queue *queue, const half_rows *shape, const float *pinned, float *to, bool add) {
    Price price(crossing(shape->rows * half_rows_stride(*shape), true),
                [=, rows = *shape] { dry_unpack_rows(rows, pinned, to); });
    gpu_import_half_rows(queue, shape, pinned, to, add);
}

WRAPPED(void, gpu_send)
(gpu_queue *queue, mailbox *mailbox, const uint64_t *ticket, int number, const float *from, int64_t count) {
    Price price = message_price(from, mailbox_floats(mailbox), count, false, false, "send");
    gpu_send(queue, mailbox, ticket, number, from, count);
}

WRAPPED(void, gpu_receive)
(gpu_queue *queue, mailbox *mailbox, const uint64_t *ticket, int number, float *to, int64_t count, bool add) {
    Price price = message_price(mailbox_floats(mailbox), to, count, true, add, "receive");
    gpu_receive(queue, mailbox, ticket, number, to, count, add);
}
}
