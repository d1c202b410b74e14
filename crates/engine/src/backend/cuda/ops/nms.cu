// Greedy non-maximum suppression. A box is {x1, y1, x2, y2}.

// Whether `Rect::iou` exceeds `threshold`, with the same rounding as on the host.
bool exceeds_iou(float4 a, float4 b, float threshold) {
    float width = fminf(a.z, b.z) - fmaxf(a.x, b.x);
    float height = fminf(a.w, b.w) - fmaxf(a.y, b.y);
    if (width <= 0 || height <= 0) return false;
    auto area = [](float4 box) { return __fmul_rn(box.z - box.x, box.w - box.y); };
    float intersection = __fmul_rn(width, height), union_area = area(a) + area(b) - intersection;
    return intersection > 0.99f * threshold * union_area && intersection / union_area > threshold;
}

// One block per list, which is `boxes[starts[list]..starts[list + 1]]` in order of decreasing score. Each tile of 64
// boxes is compared with the boxes kept so far and with itself, and is then resolved in order. Kept boxes move to the
// front of their list, and `keep_flags` is 1 at their original indices and 0 elsewhere.
LARGE_BLOCK_KERNEL batched_nms(float4 *boxes, const int *starts, Float iou_threshold, Int max_count,
                               unsigned char *keep_flags) {
    constexpr int ROW_COUNT = LARGE_BLOCK_SIZE / 64;
    __shared__ float4 tile[64];
    // Masks over the tile, in two halves: the boxes that each of its boxes overlaps, and those that earlier tiles
    // suppress.
    __shared__ unsigned overlap_masks[64][2], suppressed_mask[2];
    __shared__ uint64 keep_mask;
    int start = starts[blockIdx.x], length = starts[blockIdx.x + 1] - start, kept_count = 0, tile_start = 0;
    int column = threadIdx.x % 64, row = threadIdx.x / 64, half = column / 32;
    boxes += start, keep_flags += start;
    for (; tile_start < length && kept_count < max_count; tile_start += 64) {
        int tile_length = min(64, length - tile_start);
        if (row == 0) {
            tile[column] = column < tile_length ? boxes[tile_start + column] : float4{};
            suppressed_mask[half] = 0;
        }
        __syncthreads();
        float4 box = tile[column];
        bool is_suppressed = false;
#pragma unroll 4
        for (int kept = row; kept < kept_count; kept += ROW_COUNT)
            is_suppressed |= exceeds_iou(boxes[kept], box, iou_threshold);
        unsigned mask = __ballot_sync(FULL_MASK, is_suppressed);
        if (column % 32 == 0) atomicOr(&suppressed_mask[half], mask);
        for (int earlier = row; earlier < 64; earlier += ROW_COUNT) {
            mask = __ballot_sync(FULL_MASK, earlier < column && exceeds_iou(tile[earlier], box, iou_threshold));
            if (column % 32 == 0) overlap_masks[earlier][half] = mask;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            uint64 remaining = ~((uint64)suppressed_mask[1] << 32 | suppressed_mask[0]) & ~0ull >> (64 - tile_length);
#pragma unroll
            for (int bit = 0; bit < 64; bit++)
                remaining &=
                    remaining >> bit & 1 ? ~((uint64)overlap_masks[bit][1] << 32 | overlap_masks[bit][0]) : ~0ull;
            keep_mask = remaining;
        }
        __syncthreads();
        int rank = kept_count + __popcll(keep_mask & ((1ull << column) - 1));
        if (row == 0 && column < tile_length) {
            bool is_kept = keep_mask >> column & 1 && rank < max_count;
            keep_flags[tile_start + column] = is_kept;
            if (is_kept) boxes[rank] = box;
        }
        kept_count += __popcll(keep_mask);
    }
    for (int index = tile_start + threadIdx.x; index < length; index += LARGE_BLOCK_SIZE) keep_flags[index] = 0;
}
