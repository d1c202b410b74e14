// Resizes, crops, flips, recolors and normalizes decoded images in one pass. Each pair is {x, y}.

struct ImageInput {
    // The part of the source image that the crop reads: `pitch` pixels per row, starting at `upload_origin`.
    const unsigned char *rgb;
    Int pitch, upload_origin[2], source_size[2], resized_size[2], crop_origin[2], crop_size[2];
    Int transpose, flip_horizontal, flip_vertical, fill_color[3];
    // In fixed point, with 10 fractional bits.
    Int color_matrix[3][3], color_offset;
};

// The source pixels that one resized pixel averages along one axis. The filter widens on downscaling, to antialias.
struct TriangleFilter {
    int start, end;
    float center, inverse_radius;

    TriangleFilter(const ImageInput &image, int axis, int position) {
        double source_position = (position + 0.5) * image.source_size[axis] / image.resized_size[axis];
        float radius = fmaxf((float)image.source_size[axis] / image.resized_size[axis], 1);
        start = max((int)(source_position - radius + 0.5), 0);
        end = min((int)(source_position + radius + 0.5), image.source_size[axis]);
        center = source_position - 0.5 - start, inverse_radius = 1 / radius;
    }

    float get_weight(int position) const { return fmaxf(1 - fabsf(position - start - center) * inverse_radius, 0); }
};

struct Normalization {
    Float mean[3], std[3];
};

// One thread per pixel of `output` [N, H, W, 3].
KERNEL preprocess_images(const ImageInput *images, Normalization normalization, Shape shape, Activation *output) {
    Index index = unravel_index(shape, global_thread_id(), 0);
    if (!index.in_bounds) return;
    const ImageInput &image = images[index.image];
    int width = image.crop_size[image.transpose], height = image.crop_size[!image.transpose];
    output += 3 * (size_t)index.pixel;
    if (index.x >= width || index.y >= height) {
        output[0] = output[1] = output[2] = 0;
        return;
    }
    int unflipped_x = image.flip_horizontal ? width - 1 - index.x : index.x;
    int unflipped_y = image.flip_vertical ? height - 1 - index.y : index.y;
    int x = image.crop_origin[0] + (image.transpose ? unflipped_y : unflipped_x);
    int y = image.crop_origin[1] + (image.transpose ? unflipped_x : unflipped_y);
    int rgb[3] = {image.fill_color[0], image.fill_color[1], image.fill_color[2]};
    if (x >= 0 && x < image.resized_size[0] && y >= 0 && y < image.resized_size[1]) {
        TriangleFilter x_filter(image, 0, x), y_filter(image, 1, y);
        float sums[3] = {}, weight_sum = 0;
        for (int row = y_filter.start; row < y_filter.end; row++)
            for (int column = x_filter.start; column < x_filter.end; column++) {
                size_t row_offset = (size_t)(row - image.upload_origin[1]) * image.pitch;
                const unsigned char *pixel = image.rgb + 3 * (row_offset + column - image.upload_origin[0]);
                float weight = y_filter.get_weight(row) * x_filter.get_weight(column);
                for (int channel = 0; channel < 3; channel++) sums[channel] += weight * pixel[channel];
                weight_sum += weight;
            }
        for (int channel = 0; channel < 3; channel++) rgb[channel] = sums[channel] / weight_sum + 0.5f;
    }
    for (int channel = 0; channel < 3; channel++) {
        const Int *weights = image.color_matrix[channel];
        int fixed_point = weights[0] * rgb[0] + weights[1] * rgb[1] + weights[2] * rgb[2] + image.color_offset;
        int value = min(max(fixed_point >> 10, 0), 255);
        output[channel] = to_activation((value / 255.0f - normalization.mean[channel]) / normalization.std[channel]);
    }
}
