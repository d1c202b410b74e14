// Copies the elements of `shape` between two strided views, and converts their dtype.
KERNEL copy_strided(StridedArray source, StridedArray target, Shape shape) {
    Index index = get_thread_index(shape);
    if (index.in_bounds) target.write(index, source.read(index));
}

KERNEL fill_zeros(Array output, Int element_count) {
    unsigned offset = global_thread_id() * VECTOR_WIDTH;
    if (offset < element_count) output.write(offset, {});
}
