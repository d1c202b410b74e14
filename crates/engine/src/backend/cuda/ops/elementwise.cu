// Elementwise functions. compile.rs generates UNARY_OPS and BINARY_OPS from the tables of `UnaryOp` and `BinaryOp`.

#define FUNCTION_CASE(index, function, derivative) case index: map([](float x) { return function; }); break;
#define DERIVATIVE_CASE(index, function, derivative) case index: map([](float x) { return derivative; }); break;
#define BINARY_CASE(index, function) case index: map([](float x, float y) { return function; }); break;

KERNEL unary(Int op, Array input, Int element_count, Array output) {
    unsigned offset = global_thread_id() * VECTOR_WIDTH;
    if (offset >= element_count) return;
    Vector values = input.read(offset);
    auto map = [&](auto function) { FOR_EACH_ELEMENT values[i] = function(values[i]); };
    switch (op) { UNARY_OPS(FUNCTION_CASE) }
    output.write(offset, values);
}

KERNEL unary_backward(Int op, Array grad, Array input, Int element_count, Array input_grad) {
    unsigned offset = global_thread_id() * VECTOR_WIDTH;
    if (offset >= element_count) return;
    Vector values = input.read(offset), grads = grad.read(offset);
    auto map = [&](auto derivative) { FOR_EACH_ELEMENT grads[i] *= derivative(values[i]); };
    switch (op) { UNARY_OPS(DERIVATIVE_CASE) }
    input_grad.write(offset, grads);
}

// An operand has stride 0 on each axis along which it broadcasts to `shape`.
KERNEL binary(Int op, StridedArray lhs, StridedArray rhs, Shape shape, Array output) {
    Index index = get_thread_index(shape);
    if (!index.in_bounds) return;
    Vector values = lhs.read(index), rhs_values = rhs.read(index);
    auto map = [&](auto function) { FOR_EACH_ELEMENT values[i] = function(values[i], rhs_values[i]); };
    switch (op) { BINARY_OPS(BINARY_CASE) }
    output.write(global_thread_id() * VECTOR_WIDTH, values);
}
