// Per-channel sums over all pixels, in two passes so that the order of the additions is fixed.

// A block is `block_width` threads wide, across the channels. Block (x, part) sums its subset of the pixels into
// `partials[part][sum][channel]`, for SUM_COUNT of the `total_sum_count` sums, from `first_sum` on.
// `accumulate(pixel, channel, sums)` adds one pixel's terms.
template <int SUM_COUNT, class Accumulate>
void sum_over_pixels(Shape shape, int block_width, float *partials, int first_sum, int total_sum_count,
                     Accumulate accumulate) {
    __shared__ Vector block_sums[SUM_COUNT][BLOCK_SIZE];
    int block_height = BLOCK_SIZE / block_width;
    int channel = (blockIdx.x * block_width + threadIdx.x % block_width) * VECTOR_WIDTH;
    Vector sums[SUM_COUNT] = {};
    if (channel < shape.channels) {
        unsigned first_pixel = blockIdx.y * block_height + threadIdx.x / block_width;
#pragma unroll 4
        for (unsigned pixel = first_pixel; pixel < shape.pixel_count(); pixel += gridDim.y * block_height)
            accumulate(pixel, channel, sums);
    }
    for (int sum = 0; sum < SUM_COUNT; sum++) block_sums[sum][threadIdx.x] = sums[sum];
    for (int stride = BLOCK_SIZE / 2; stride >= block_width; stride /= 2) {
        __syncthreads();
        for (int sum = 0; sum < SUM_COUNT && threadIdx.x < stride; sum++)
            add_scaled(block_sums[sum][threadIdx.x], block_sums[sum][threadIdx.x + stride], 1);
    }
    for (int sum = 0; sum < SUM_COUNT && threadIdx.x < block_width && channel < shape.channels; sum++)
        *(Vector *)(partials + ((size_t)blockIdx.y * total_sum_count + first_sum + sum) * shape.channels + channel) =
            block_sums[sum][threadIdx.x];
}

// The partial sums of `x` and of `x * y`.
KERNEL channel_sums(Shape shape, Int block_width, float *partials, const Activation *x, const Activation *y) {
    sum_over_pixels<2>(shape, block_width, partials, 0, 2, [&](size_t pixel, int channel, Vector *sums) {
        size_t offset = pixel * shape.channels + channel;
        Vector values = load(x + offset);
        add_scaled(sums[0], values, 1);
        add_product(sums[1], values, x == y ? values : load(y + offset));
    });
}

// [part_count, column_count]
struct PartialSums {
    const float *values;
    Int part_count, column_count;

    // A whole warp must call this together.
    double reduce(int column) const {
        double sum = 0;
        for (int part = threadIdx.x % 32; part < part_count; part += 32)
            sum += values[(size_t)part * column_count + column];
        return warp_sum(sum);
    }
};

// One warp per column. `scale` is null, or has `scale_length` values that repeat along `output`.
KERNEL reduce_partials(PartialSums partials, Int first_column, Int column_count, const float *scale, Int scale_length,
                       float *output) {
    unsigned column = global_warp_id();
    if (column >= column_count) return;
    double sum = partials.reduce(first_column + column);
    if (threadIdx.x % 32 == 0) output[column] = scale ? sum * scale[column % scale_length] : sum;
}
