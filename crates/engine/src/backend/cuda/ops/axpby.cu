// `x * x_scale + y * y_scale` with an epilogue. Each scale has one value per channel, or is null.
KERNEL axpby(Matrix x, const float *x_scale, Matrix y, const float *y_scale, EpilogueWriter writer) {
    Index index = get_thread_index(writer.shape);
    if (!index.in_bounds) return;
    Vector sums = scale_channels(x.read(index.pixel, index.channel), x_scale, index.channel);
    add_scaled(sums, scale_channels(y.read(index.pixel, index.channel), y_scale, index.channel), 1);
    writer.write(index, sums);
}
