// Layer norm over the last axis of [row_count, channel_count], and its gradients.

struct RowStats {
    float mean, inverse_std;

    Vector normalize(Vector values) const {
        FOR_EACH_ELEMENT values[i] = (values[i] - mean) * inverse_std;
        return values;
    }
};

// A whole warp calls this together, for the row that starts at `start`.
RowStats compute_row_stats(Array input, unsigned start, int channel_count, float epsilon) {
    float sum = 0, square_sum = 0;
    FOR_EACH_CHANNEL(channel_count) {
        Vector values = input.read(start + channel);
        FOR_EACH_ELEMENT sum += values[i];
    }
    float mean = warp_sum(sum) / channel_count;
    FOR_EACH_CHANNEL(channel_count) {
        Vector values = input.read(start + channel);
        FOR_EACH_ELEMENT square_sum += (values[i] - mean) * (values[i] - mean);
    }
    return {mean, 1 / sqrtf(warp_sum(square_sum) / channel_count + epsilon)};
}

// One warp per row.
KERNEL layer_norm(Array input, Int row_count, Int channel_count, const float *gamma, const float *beta, Float epsilon,
                  Array output) {
    if (global_warp_id() >= row_count) return;
    unsigned start = global_warp_id() * channel_count;
    RowStats stats = compute_row_stats(input, start, channel_count, epsilon);
    FOR_EACH_CHANNEL(channel_count) {
        Vector values = load(beta + channel);
        add_product(values, stats.normalize(input.read(start + channel)), load(gamma + channel));
        output.write(start + channel, values);
    }
}

// One warp per row. It adds `residual`, unless that is null, and writes `row_stats` for `layer_norm_backward_params`.
KERNEL layer_norm_backward(Array grad, Array input, Array residual, Int row_count, Int channel_count,
                           const float *gamma, Float epsilon, RowStats *row_stats, Array input_grad) {
    if (global_warp_id() >= row_count) return;
    unsigned start = global_warp_id() * channel_count;
    RowStats stats = compute_row_stats(input, start, channel_count, epsilon);
    if (threadIdx.x % 32 == 0) row_stats[global_warp_id()] = stats;
    float grad_sum = 0, product_sum = 0;
    FOR_EACH_CHANNEL(channel_count) {
        Vector grads = scale_channels(grad.read(start + channel), gamma, channel);
        Vector normalized = stats.normalize(input.read(start + channel));
        FOR_EACH_ELEMENT grad_sum += grads[i], product_sum += grads[i] * normalized[i];
    }
    float grad_mean = warp_sum(grad_sum) / channel_count, product_mean = warp_sum(product_sum) / channel_count;
    FOR_EACH_CHANNEL(channel_count) {
        Vector grads = scale_channels(grad.read(start + channel), gamma, channel);
        Vector normalized = stats.normalize(input.read(start + channel));
        FOR_EACH_ELEMENT grads[i] = (grads[i] - grad_mean - normalized[i] * product_mean) * stats.inverse_std;
        if (residual.data) add_scaled(grads, residual.read(start + channel), 1);
        input_grad.write(start + channel, grads);
    }
}

// The partial sums of the gradients of gamma and of beta.
KERNEL layer_norm_backward_params(Shape shape, Int block_width, float *partials, Array grad, Array input,
                                  const RowStats *row_stats) {
    sum_over_pixels<2>(shape, block_width, partials, 0, 2, [&](unsigned row, int channel, Vector *sums) {
        unsigned offset = row * shape.channels + channel;
        Vector grads = grad.read(offset);
        add_product(sums[0], grads, row_stats[row].normalize(input.read(offset)));
        add_scaled(sums[1], grads, 1);
    });
}
