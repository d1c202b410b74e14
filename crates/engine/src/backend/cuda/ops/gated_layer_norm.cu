// Layer norm fused with a highway gate or a ReLU, dropout and a padding mask. One warp per time step.

struct SequenceInfo {
    unsigned length, dropout_seed;
};

struct GatedLayerNormArgs {
    // The output's shape. With `carry`, `input` has twice the channels: the gate's, and then the candidate's.
    Shape shape;
    Matrix input, carry;
    const float *gammas[2], *betas[2];
    const SequenceInfo *sequences;
    Int relu;
    Float dropout, epsilon;

    int group_count() const { return carry.data ? 2 : 1; }

    float dropout_scale(Index index, int channel) const {
        unsigned seed = sequences[index.image].dropout_seed;
        unsigned hash = (seed ^ (index.x * shape.channels + channel)) * 0x9E3779B1;
        hash = ((hash ^ hash >> 15) + seed) * 0x85EBCA6B;
        hash = (hash ^ hash >> 13) * 0xC2B2AE35;
        return (float)(hash >> 8) < dropout * (1 << 24) ? 0 : 1 / (1 - dropout);
    }
};

// One group of channels of one time step, with its statistics.
struct NormGroup {
    const GatedLayerNormArgs &args;
    int row, group;
    float mean = 0, inverse_std = 0;

    NormGroup(const GatedLayerNormArgs &args, int row, int group) : args(args), row(row), group(group) {
        if (group >= args.group_count()) return;
        int channel_count = args.shape.channels;
        float sum = 0, square_sum = 0;
        FOR_EACH_CHANNEL(channel_count) {
            Vector values = read_input(channel);
            FOR_EACH_ELEMENT sum += values[i];
        }
        mean = warp_sum(sum) / channel_count;
        FOR_EACH_CHANNEL(channel_count) {
            Vector values = read_input(channel);
            FOR_EACH_ELEMENT square_sum += (values[i] - mean) * (values[i] - mean);
        }
        inverse_std = 1 / sqrtf(warp_sum(square_sum) / channel_count + args.epsilon);
    }

    int column(int channel) const { return group * args.shape.channels + channel; }
    Vector read_input(int channel) const { return args.input.read(row, column(channel)); }

    Vector read_normalized(int channel) const {
        Vector values = read_input(channel);
        FOR_EACH_ELEMENT values[i] = (values[i] - mean) * inverse_std;
        return values;
    }

    // `normalized * gamma + beta`
    Vector read_output(int channel) const {
        if (group >= args.group_count()) return {};
        Vector values = load(args.betas[group] + channel);
        add_product(values, read_normalized(channel), load(args.gammas[group] + channel));
        return values;
    }
};

KERNEL gated_layer_norm(GatedLayerNormArgs args, Matrix output) {
    Index index = unravel_index(args.shape, global_warp_id(), 0);
    if (!index.in_bounds) return;
    bool is_padding = index.x >= args.sequences[index.image].length;
    NormGroup first_group(args, index.pixel, 0), second_group(args, index.pixel, 1);
    FOR_EACH_CHANNEL(args.shape.channels) {
        Vector values = first_group.read_output(channel), candidates = second_group.read_output(channel);
        Vector carry = args.carry.read(index.pixel, channel);
        FOR_EACH_ELEMENT {
            float value = values[i];
            if (args.group_count() == 2) value = carry[i] + sigmoid(value) * (candidates[i] - carry[i]);
            else if (args.relu && value < 0) value = 0;
            values[i] = is_padding ? 0 : value * args.dropout_scale(index, channel + i);
        }
        output.write(index.pixel, channel, values);
    }
}

// `affine_grad` is the gradient of `normalized * gamma + beta`. It and `normalized` have the input's shape, and their
// channel sums are the gradients of beta and gamma.
KERNEL gated_layer_norm_backward(GatedLayerNormArgs args, Matrix grad, Matrix input_grad, Matrix carry_grad,
                                 Matrix affine_grad, Matrix normalized) {
    Index index = unravel_index(args.shape, global_warp_id(), 0);
    if (!index.in_bounds) return;
    bool is_padding = index.x >= args.sequences[index.image].length;
    NormGroup first_group(args, index.pixel, 0), second_group(args, index.pixel, 1);
    // For each group, pass 0 computes the means of `normalized_grad` and of `normalized_grad * normalized` for pass 1.
    float grad_means[2] = {}, product_means[2] = {};
#pragma unroll
    for (int pass = 0; pass < 2; pass++) {
        FOR_EACH_CHANNEL(args.shape.channels) {
            Vector values = first_group.read_output(channel), candidates = second_group.read_output(channel);
            Vector carry = args.carry.read(index.pixel, channel);
            Vector grads = grad.read(index.pixel, channel), affine_grads[2] = {};
            FOR_EACH_ELEMENT {
                float masked_grad = is_padding ? 0 : grads[i] * args.dropout_scale(index, channel + i);
                float gate = sigmoid(values[i]);
                if (args.group_count() == 2)
                    affine_grads[0][i] = masked_grad * gate * (1 - gate) * (candidates[i] - carry[i]);
                else if (!args.relu || values[i] > 0) affine_grads[0][i] = masked_grad;
                affine_grads[1][i] = masked_grad * gate, grads[i] = masked_grad * (1 - gate);
            }
            if (pass == 1 && args.group_count() == 2) carry_grad.write(index.pixel, channel, grads);
#pragma unroll
            for (int group = 0; group < 2; group++) {
                if (group >= args.group_count()) break;
                const NormGroup &norm = group ? second_group : first_group;
                Vector normalized_values = norm.read_normalized(channel);
                Vector normalized_grads = scale_channels(affine_grads[group], args.gammas[group], channel);
                if (pass == 0) {
                    FOR_EACH_ELEMENT {
                        grad_means[group] += normalized_grads[i];
                        product_means[group] += normalized_grads[i] * normalized_values[i];
                    }
                    continue;
                }
                Vector input_grads;
                FOR_EACH_ELEMENT input_grads[i] = norm.inverse_std * (normalized_grads[i] - grad_means[group] -
                                                                      normalized_values[i] * product_means[group]);
                input_grad.write(index.pixel, norm.column(channel), input_grads);
                affine_grad.write(index.pixel, norm.column(channel), affine_grads[group]);
                normalized.write(index.pixel, norm.column(channel), normalized_values);
            }
        }
#pragma unroll
        for (int group = 0; group < 2; group++) {
            grad_means[group] = warp_sum(grad_means[group]) / args.shape.channels;
            product_means[group] = warp_sum(product_means[group]) / args.shape.channels;
        }
    }
}
