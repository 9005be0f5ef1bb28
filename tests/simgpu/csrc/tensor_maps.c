/* Tensor maps that the host encodes, within the limits that cuda.h states. */
#include "modules.h"

/* cuda.h and PTX number the types alike, but for these three. */
static int type_in_ptx(int type) {
    enum { FLOAT64 = 8, BFLOAT16, FLOAT32_FTZ };
    return type == FLOAT32_FTZ ? FLOAT64 : type == FLOAT64 || type == BFLOAT16 ? type + 1 : type;
}

API int cuTensorMapEncodeTiled(TensorMap *map, int type, uint32_t rank, uint64_t address, const uint64_t *sizes,
                               const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                               int swizzle, int promotion, int fill) {
    enum { LONGEST_BOX = 256, LONGEST_STEP = 8, ALIGNMENT = 16 };
    if (!rank || rank > MOST_AXES || address % ALIGNMENT) return INVALID_VALUE;
    *map = (TensorMap){address, .last_axis = rank - 1, .type = type_in_ptx(type), interleave, swizzle, fill};
    for (uint32_t axis = 0; axis < rank; axis++) {
        if (!sizes[axis] || sizes[axis] >> 32 || !box[axis] || box[axis] > LONGEST_BOX) return INVALID_VALUE;
        if (!steps[axis] || steps[axis] > LONGEST_STEP) return INVALID_VALUE;
        if (axis && (strides[axis - 1] % ALIGNMENT || strides[axis - 1] >> 40)) return INVALID_VALUE;
        map->sizes[axis] = sizes[axis];
        map->box[axis] = box[axis];
        map->steps[axis] = steps[axis];
        if (axis) map->strides[axis - 1] = strides[axis - 1];
    }
    return OK;
}

NO_OP(cuTensorMapEncodeIm2col) /* a kernel that uses such a map is not computed */
