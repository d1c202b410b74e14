// Operands of the general kernels, which accept either dtype whatever the activation dtype is.

// A contiguous tensor with fewer than 2^31 elements, in f32 or else in bf16.
struct Array {
    void *data;
    Int is_f32;

    float get(unsigned offset) const { return is_f32 ? ((float *)data)[offset] : to_f32(((Bf16 *)data)[offset]); }

    void set(unsigned offset, float value) const {
        if (is_f32) ((float *)data)[offset] = value;
        else ((Bf16 *)data)[offset] = to_bf16(value);
    }

    // `offset` must be a multiple of VECTOR_WIDTH.
    Vector read(unsigned offset) const { return is_f32 ? load((float *)data + offset) : load((Bf16 *)data + offset); }

    void write(unsigned offset, Vector values) const {
        if (is_f32) store((float *)data + offset, values);
        else store((Bf16 *)data + offset, values);
    }
};

// An array with a `StridedView`. If `strides[3]` is 1, each vector's offset must be a multiple of VECTOR_WIDTH.
struct StridedArray {
    Array array;
    Int base_offset, strides[4];

    unsigned get_offset(Index index) const {
        return base_offset + index.image * strides[0] + index.y * strides[1] + index.x * strides[2] +
               index.channel * strides[3];
    }

    Vector read(Index index) const {
        unsigned offset = get_offset(index);
        if (strides[3] == 1) return array.read(offset);
        Vector values;
        FOR_EACH_ELEMENT values[i] = array.get(offset + i * strides[3]);
        return values;
    }

    void write(Index index, Vector values) const {
        unsigned offset = get_offset(index);
        if (strides[3] == 1) array.write(offset, values);
        else FOR_EACH_ELEMENT array.set(offset + i * strides[3], values[i]);
    }
};
