// The `k` anchors with the highest scores in each segment, by a radix select and then a rank sort.

// For kernels in which one block processes a whole list.
constexpr int LARGE_BLOCK_SIZE = 1024;
#define LARGE_BLOCK_KERNEL extern "C" __global__ __launch_bounds__(LARGE_BLOCK_SIZE) void

// The anchors of one image on one feature map.
struct ScoreSegment {
    const float *scores;
    const float4 *deltas;
    Int length, k, output_offset;
};

// A unique key that increases with `score` as in `f32::total_cmp`, and for equal scores decreases with `index`.
uint64 make_sort_key(float score, unsigned index) {
    unsigned bits = __float_as_uint(score);
    return (uint64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

// One block per segment finds a threshold that exactly `k` keys reach, one digit at a time, and writes those keys in
// any order.
LARGE_BLOCK_KERNEL top_k_select(const ScoreSegment *segments, uint64 *keys) {
    constexpr int DIGIT_BITS = 11, BIN_COUNT = 1 << DIGIT_BITS, BINS_PER_LANE = BIN_COUNT / 32;
    __shared__ unsigned histogram[BIN_COUNT], remaining_count, output_count, is_done;
    __shared__ uint64 threshold;
    ScoreSegment segment = segments[blockIdx.x];
    if (segment.k == 0) return;
    if (threadIdx.x == 0) {
        threshold = output_count = 0;
        remaining_count = segment.k;
        is_done = segment.k == segment.length;
    }
    __syncthreads();
    for (int unknown_bits = 64; !is_done; unknown_bits -= DIGIT_BITS) {
        int shift = max(unknown_bits - DIGIT_BITS, 0);
        uint64 prefix = threshold, max_suffix = ~0ull >> (64 - unknown_bits);
        for (int bin = threadIdx.x; bin < BIN_COUNT; bin += LARGE_BLOCK_SIZE) histogram[bin] = 0;
        __syncthreads();
#pragma unroll 8
        for (int index = threadIdx.x; index < segment.length; index += LARGE_BLOCK_SIZE) {
            uint64 suffix = make_sort_key(segment.scores[index], index) - prefix;
            if (suffix <= max_suffix) atomicAdd(&histogram[suffix >> shift], 1);
        }
        __syncthreads();
        if (threadIdx.x < 32) {
            unsigned lane_count = 0, needed_count = remaining_count;
            for (int bin = 0; bin < BINS_PER_LANE; bin++)
                lane_count += histogram[threadIdx.x * BINS_PER_LANE + (bin + threadIdx.x) % BINS_PER_LANE];
            unsigned higher_count = 0;
            for (int lane = 0; lane < 32; lane++)
                higher_count += __shfl_sync(FULL_MASK, lane_count, lane) * (lane > threadIdx.x);
            __syncwarp();
            if (higher_count < needed_count && needed_count <= higher_count + lane_count) {
                int bin = (threadIdx.x + 1) * BINS_PER_LANE - 1;
                for (; higher_count + histogram[bin] < needed_count; bin--) higher_count += histogram[bin];
                threshold = prefix + ((uint64)bin << shift);
                remaining_count = needed_count - higher_count;
                is_done = histogram[bin] == needed_count - higher_count;
            }
        }
        __syncthreads();
    }
    uint64 min_key = threshold;
#pragma unroll 8
    for (int index = threadIdx.x; index < segment.length; index += LARGE_BLOCK_SIZE) {
        uint64 key = make_sort_key(segment.scores[index], index);
        if (key >= min_key) keys[segment.output_offset + atomicAdd(&output_count, 1)] = key;
    }
}

struct ScoredAnchor {
    float score;
    unsigned index;
    float deltas[4];
};

// One thread per key, whose rank is the number of larger keys. `blockIdx.x` is the segment.
KERNEL top_k_sort(const ScoreSegment *segments, const uint64 *keys, ScoredAnchor *anchors) {
    __shared__ uint64 tile[BLOCK_SIZE];
    ScoreSegment segment = segments[blockIdx.x];
    int key_index = blockIdx.y * BLOCK_SIZE + threadIdx.x, rank = 0;
    uint64 key = key_index < segment.k ? keys[segment.output_offset + key_index] : 0;
    for (int start = 0; start < segment.k; start += BLOCK_SIZE) {
        __syncthreads();
        tile[threadIdx.x] = start + threadIdx.x < segment.k ? keys[segment.output_offset + start + threadIdx.x] : 0;
        __syncthreads();
#pragma unroll 16
        for (int other = 0; other < BLOCK_SIZE; other++) rank += tile[other] > key;
    }
    if (key_index >= segment.k) return;
    unsigned index = ~(unsigned)key;
    float4 deltas = segment.deltas[index];
    anchors[segment.output_offset + rank] = {segment.scores[index], index, {deltas.x, deltas.y, deltas.z, deltas.w}};
}
