// Nearest-neighbor resizing and its gradient.

KERNEL resize_nearest(Matrix input, Shape input_shape, EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    int y = (uint64)index.y * input_shape.height / writer.shape.height;
    int x = (uint64)index.x * input_shape.width / writer.shape.width;
    writer.write(index, input.read(input_shape.pixel_index(index.image, y, x), index.channel));
}

KERNEL resize_nearest_backward(Matrix grad, Shape output_shape, EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    // The first output position that reads input `position` or a later one.
    auto first_output = [](uint64 position, int output_size, int input_size) {
        return (int)((position * output_size + input_size - 1) / input_size);
    };
    int top = first_output(index.y, output_shape.height, writer.shape.height);
    int bottom = first_output(index.y + 1, output_shape.height, writer.shape.height);
    int left = first_output(index.x, output_shape.width, writer.shape.width);
    int right = first_output(index.x + 1, output_shape.width, writer.shape.width);
    Vector sums = {};
    for (int y = top; y < bottom; y++)
        for (int x = left; x < right; x++)
            add_scaled(sums, grad.read(output_shape.pixel_index(index.image, y, x), index.channel), 1);
    writer.write(index, sums);
}
