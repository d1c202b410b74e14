// The per-channel terms of batch norm, from the partial sums of `channel_sums`. One warp per channel.

// `partials` are those of `input` and `input * input`. The normalized output is `input * scales + biases`.
KERNEL batch_norm_stats(PartialSums partials, Int pixel_count, const float *gamma, const float *beta, Float epsilon,
                        float *means, float *variances, float *unbiased_variances, float *scales, float *biases) {
    unsigned channel = global_warp_id(), channel_count = partials.column_count / 2;
    if (channel >= channel_count) return;
    double count = max(pixel_count, 1), mean = partials.reduce(channel) / count;
    double variance = partials.reduce(channel_count + channel) / count - mean * mean;
    if (threadIdx.x % 32) return;
    variances[channel] = variance = variance < 0 ? 0 : variance;
    means[channel] = mean;
    unbiased_variances[channel] = variance * count / fmax(count - 1, 1.0);
    float scale = scales[channel] = gamma[channel] / sqrtf((float)variance + epsilon);
    biases[channel] = beta[channel] - (float)mean * scale;
}

// `partials` are those of `grad` and `grad * input`.
// The input gradient is `grad * grad_scales + input * input_scales + offsets`.
KERNEL batch_norm_backward_coefficients(PartialSums partials, Int pixel_count, const float *gamma, const float *means,
                                        const float *variances, Float epsilon, float *grad_scales, float *input_scales,
                                        float *offsets, float *gamma_grads, float *beta_grads) {
    unsigned channel = global_warp_id(), channel_count = partials.column_count / 2;
    if (channel >= channel_count) return;
    double beta_grad = partials.reduce(channel), product_sum = partials.reduce(channel_count + channel);
    if (threadIdx.x % 32) return;
    double count = max(pixel_count, 1), mean = means[channel];
    double inverse_std = rsqrt((double)(variances[channel] + epsilon));
    double gamma_grad = (product_sum - mean * beta_grad) * inverse_std, grad_scale = gamma[channel] * inverse_std;
    double input_scale = -grad_scale * inverse_std * gamma_grad / count;
    grad_scales[channel] = grad_scale;
    input_scales[channel] = input_scale;
    offsets[channel] = -grad_scale * beta_grad / count - input_scale * mean;
    gamma_grads[channel] = gamma_grad;
    beta_grads[channel] = beta_grad;
}
