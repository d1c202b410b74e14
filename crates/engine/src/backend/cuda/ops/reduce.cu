// Reductions, in an order that depends only on the shape.

enum ReduceOp { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN };

// NaN propagates.
float combine(int op, float a, float b) {
    if (op == REDUCE_SUM) return a + b;
    return a != a || (op == REDUCE_MAX ? a > b : a < b) ? a : b;
}

// Reduces `input` [outer, length, inner_size] to `output` [outer, part_count, inner_size], which has `output_count`
// elements. A part covers `part_length` positions. `group_size` threads, 1 or 32, compute each output element.
KERNEL reduce(Int op, Float identity, Array input, Int length, Int inner_size, Int part_length, Int part_count,
              Int group_size, Int output_count, float *output) {
    unsigned output_index = group_size == 1 ? global_thread_id() : global_warp_id(), lane = threadIdx.x % group_size;
    if (output_index >= output_count) return;
    unsigned inner = output_index % inner_size, row = output_index / inner_size;
    unsigned outer = row / part_count, start = row % part_count * part_length;
    unsigned end = start + min(part_length, length - (int)start);
    float result = identity;
#pragma unroll 4
    for (unsigned position = start + lane; position < end; position += group_size)
        result = combine(op, result, input.get((outer * length + position) * inner_size + inner));
    for (int distance = group_size / 2; distance; distance /= 2)
        result = combine(op, result, __shfl_xor_sync(FULL_MASK, result, distance));
    if (lane == 0) output[output_index] = result;
}
