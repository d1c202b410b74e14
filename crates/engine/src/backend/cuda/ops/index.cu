// Selection along one axis, and its gradient. `output_shape` is [1, outer size, positions, inner size].

KERNEL index_select(Array input, Int input_length, const unsigned *indices, Shape output_shape, Array output) {
    Index index = get_thread_index(output_shape);
    if (!index.in_bounds) return;
    unsigned offset = (index.y * input_length + indices[index.x]) * output_shape.channels + index.channel;
    output.write(global_thread_id() * VECTOR_WIDTH, input.read(offset));
}

// Output position `x` gathers the source positions `positions[starts[x]..starts[x + 1]]`, so that no atomic addition is
// needed.
KERNEL index_add(Array source, Int source_length, const unsigned *starts, const unsigned *positions, Shape output_shape,
                 Array output) {
    Index index = get_thread_index(output_shape);
    if (!index.in_bounds) return;
    Vector sums = {};
    for (unsigned entry = starts[index.x]; entry < starts[index.x + 1]; entry++) {
        unsigned offset = (index.y * source_length + positions[entry]) * output_shape.channels + index.channel;
        add_scaled(sums, source.read(offset), 1);
    }
    output.write(global_thread_id() * VECTOR_WIDTH, sums);
}
