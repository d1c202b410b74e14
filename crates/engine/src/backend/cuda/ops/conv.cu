// Layout conversions for cuDNN and cuBLASLt, and depthwise convolutions, which are memory-bound.

// Writes each output pixel's patch as one row. `patches_shape.channels` is padded with zeros to a multiple of 8.
KERNEL im2col(const Activation *input, Shape input_shape, ConvGeometry geometry, Shape patches_shape,
              Activation *patches) {
    typedef AlignedArray<Activation, VECTOR_WIDTH> Stored;
    Index index = get_thread_index(patches_shape, 8);
    if (!index.in_bounds) return;
    unsigned tap = index.channel / (unsigned)input_shape.channels, channel = index.channel - tap * input_shape.channels;
    unsigned tap_y = tap / geometry.kernel[1], tap_x = tap - tap_y * geometry.kernel[1];
    AlignedArray<Activation, 8> patch = {};
#pragma unroll
    for (int column = 0; column < 8; column += VECTOR_WIDTH) {
        int y = geometry.input_position(0, index.y, tap_y), x = geometry.input_position(1, index.x, tap_x);
        if (tap_y < geometry.kernel[0] && input_shape.contains(y, x)) {
            size_t offset = (size_t)input_shape.pixel_index(index.image, y, x) * input_shape.channels + channel;
            *(Stored *)(patch.elements + column) = *(const Stored *)(input + offset);
        }
        if (++channel == input_shape.channels) channel = 0, tap_x++;
        if (tap_x == geometry.kernel[1]) tap_x = 0, tap_y++;
    }
    *(AlignedArray<Activation, 8> *)(patches + (size_t)index.pixel * patches_shape.channels + index.channel) = patch;
}

// Each input element gathers its entries of `patches`.
KERNEL col2im(Matrix patches, Shape output_shape, ConvGeometry geometry, EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    Vector sums = {};
    geometry.for_each_output(index, output_shape, [&](int tap, int pixel) {
        add_scaled(sums, patches.read(pixel, tap * writer.shape.channels + index.channel), 1);
    });
    writer.write(index, sums);
}

// Multiplies `weights` [patch_length, output channels] by `scale`, and pads both axes with zeros.
KERNEL pack_weights(Matrix weights, Int patch_length, const float *scale, EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    bool is_weight = index.pixel < patch_length && index.channel < weights.pitch;
    writer.write(index,
                 is_weight ? scale_channels(weights.read(index.pixel, index.channel), scale, index.channel) : Vector{});
}

// Transposes the engine's layout `hwio` into cuDNN's `ohwi`, or the reverse, and multiplies each output channel by
// `scale`. Each block moves a tile of 32 x 32 values through shared memory.
KERNEL transpose_filter(float *hwio, Activation *ohwi, Int patch_length, Int output_channels, const float *scale,
                        Int to_ohwi) {
    __shared__ float tile[32][33];
    int lane = threadIdx.x % 32, first_position = blockIdx.x * 32, first_output = blockIdx.y * 32;
    for (int is_writing = 0; is_writing < 2; is_writing++) {
        bool accesses_hwio = is_writing != to_ohwi;
        for (int row = threadIdx.x / 32; row < 32; row += BLOCK_SIZE / 32) {
            int position = first_position + (accesses_hwio ? row : lane);
            int output = first_output + (accesses_hwio ? lane : row);
            if (position >= patch_length || output >= output_channels) continue;
            float &value = tile[position - first_position][output - first_output], factor = scale ? scale[output] : 1;
            float *hwio_element = hwio + (size_t)position * output_channels + output;
            Activation *ohwi_element = ohwi + (size_t)output * patch_length + position;
            if (!is_writing) value = accesses_hwio ? *hwio_element : to_f32(*ohwi_element);
            else if (accesses_hwio) *hwio_element = value * factor;
            else *ohwi_element = to_activation(value * factor);
        }
        __syncthreads();
    }
}

KERNEL depthwise_conv(Matrix input, Shape input_shape, ConvGeometry geometry, Matrix weights, const float *scale,
                      EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    Vector sums = {};
    geometry.for_each_input(index, input_shape, [&](int tap, int pixel) {
        add_product(sums, input.read(pixel, index.channel), weights.read(tap, index.channel));
    });
    writer.write(index, scale_channels(sums, scale, index.channel));
}

KERNEL depthwise_conv_backward_data(Matrix grad, Shape output_shape, ConvGeometry geometry, Matrix weights,
                                    const float *scale, EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    Vector sums = {};
    geometry.for_each_output(index, output_shape, [&](int tap, int pixel) {
        add_product(sums, grad.read(pixel, index.channel), weights.read(tap, index.channel));
    });
    writer.write(index, scale_channels(sums, scale, index.channel));
}

// `blockIdx.z` is the tap.
KERNEL depthwise_conv_backward_weight(Shape output_shape, Int block_width, float *partials, Matrix grad, Matrix input,
                                      Shape input_shape, ConvGeometry geometry) {
    int tap_y = blockIdx.z / geometry.kernel[1], tap_x = blockIdx.z % geometry.kernel[1];
    auto accumulate = [&](unsigned pixel, int channel, Vector *sums) {
        Index index = unravel_index(output_shape, pixel, channel);
        int y = geometry.input_position(0, index.y, tap_y), x = geometry.input_position(1, index.x, tap_x);
        if (!input_shape.contains(y, x)) return;
        add_product(*sums, grad.read(pixel, channel), input.read(input_shape.pixel_index(index.image, y, x), channel));
    };
    sum_over_pixels<1>(output_shape, block_width, partials, blockIdx.z, gridDim.z, accumulate);
}
