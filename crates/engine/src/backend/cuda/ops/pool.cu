// Max pooling and its gradient.

KERNEL max_pool(Matrix input, Shape input_shape, ConvGeometry geometry, EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    Vector maxima;
    FOR_EACH_ELEMENT maxima[i] = -infinity();
    geometry.for_each_input(index, input_shape, [&](int, int pixel) {
        Vector values = input.read(pixel, index.channel);
        FOR_EACH_ELEMENT maxima[i] = fmaxf(maxima[i], values[i]);
    });
    writer.write(index, maxima);
}

// Each input element gathers the gradient of every window in which it is the first maximum.
KERNEL max_pool_backward(Matrix grad, Matrix output, Shape output_shape, Matrix input, ConvGeometry geometry,
                         EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    Vector values = input.read(index.pixel, index.channel), sums = {};
    geometry.for_each_output(index, output_shape, [&](int tap, int output_pixel) {
        Vector maxima = output.read(output_pixel, index.channel), grads = grad.read(output_pixel, index.channel);
        Index output_index = unravel_index(output_shape, output_pixel, 0);
        geometry.for_each_input(output_index, writer.shape, [&](int earlier_tap, int pixel) {
            if (earlier_tap >= tap) return;
            Vector earlier_values = input.read(pixel, index.channel);
            FOR_EACH_ELEMENT if (earlier_values[i] == maxima[i]) grads[i] = 0;
        });
        FOR_EACH_ELEMENT if (values[i] == maxima[i]) sums[i] += grads[i];
    });
    writer.write(index, sums);
}
