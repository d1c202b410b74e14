// Multi-tensor kernels: one launch covers all parameters. Each block processes CHUNK_SIZE elements of one tensor.

constexpr int CHUNK_SIZE = 8192;
enum OptimizerKind { SGD, ADAMW, RMSPROP };

struct TensorEntry {
    Int first_block, length;
    float *target;
    const float *source;
    float *state[2];
    Int kind;
    // For `lerp`, `step_size` is the interpolation weight. For `optimizer_step`, it is the learning rate.
    Float step_size, weight_decay, gradient_scale, epsilon;
    // For each state tensor: its momentum or else `1 - beta`, and AdamW's bias correction.
    Float state_factors[2], bias_corrections[2];
};

// Calls `visit(entry, index)` for this thread's elements of this block's chunk.
template <class Visit> void for_each_chunk_element(const TensorEntry *entries, int entry_count, Visit visit) {
    int low = 0;
    for (int high = entry_count; high - low > 1;) {
        int middle = (low + high) / 2;
        (entries[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    TensorEntry entry = entries[low];
    int start = (blockIdx.x - entry.first_block) * CHUNK_SIZE, end = start + min(CHUNK_SIZE, entry.length - start);
#pragma unroll 4
    for (int index = start + threadIdx.x; index < end; index += BLOCK_SIZE) visit(entry, index);
}

// Writes one partial sum for each block.
KERNEL squared_norms(const TensorEntry *entries, Int entry_count, float *partials) {
    float sum = 0;
    for_each_chunk_element(entries, entry_count, [&](const TensorEntry &entry, int index) {
        sum += entry.source[index] * entry.source[index];
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

KERNEL lerp(const TensorEntry *entries, Int entry_count) {
    for_each_chunk_element(entries, entry_count, [](const TensorEntry &entry, int index) {
        entry.target[index] += entry.step_size * (entry.source[index] - entry.target[index]);
    });
}

// `target` is the parameter, and `source` is its gradient.
KERNEL optimizer_step(const TensorEntry *entries, Int entry_count) {
    for_each_chunk_element(entries, entry_count, [](const TensorEntry &entry, int index) {
        float weight = entry.target[index], grad = entry.gradient_scale * entry.source[index];
        float momentum = entry.state[0][index], mean_square = entry.kind == SGD ? 0 : entry.state[1][index];
        float decay = entry.weight_decay * weight;
        if (entry.kind != ADAMW) grad += decay;
        mean_square += entry.state_factors[1] * (grad * grad - mean_square);
        if (entry.kind == SGD) {
            momentum = entry.state_factors[0] * momentum + grad;
            weight -= entry.step_size * momentum;
        } else if (entry.kind == ADAMW) {
            momentum += entry.state_factors[0] * (grad - momentum);
            weight -= entry.step_size * (decay + entry.bias_corrections[0] * momentum /
                                                     (sqrtf(entry.bias_corrections[1] * mean_square) + entry.epsilon));
        } else {
            momentum = entry.state_factors[0] * momentum + entry.step_size * grad / sqrtf(mean_square + entry.epsilon);
            weight -= momentum;
        }
        entry.target[index] = weight, entry.state[0][index] = momentum;
        if (entry.kind != SGD) entry.state[1][index] = mean_square;
    });
}
