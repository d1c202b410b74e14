//! Non-maximum suppression.

use pulp::Simd;

use crate::Rect;
use crate::backend::cpu::isa::{Isa, vector_offsets};

/// Sixteen kept boxes in struct-of-arrays layout, so that a candidate is compared with all at once. Unused lanes have
/// zero area.
#[derive(Clone, Default)]
struct KeptBoxGroup {
    coordinates: [[f32; 16]; 4],
    areas: [f32; 16],
}

/// Greedy NMS of `boxes`, which are sorted by descending score. Returns the indices of up to `max_count` kept boxes.
pub fn nms<I: Isa>(isa: I, boxes: &[Rect], iou_threshold: f32, max_count: usize) -> Vec<usize> {
    let mut keep_indices = Vec::new();
    let mut groups = Vec::<KeptBoxGroup>::new();
    isa.vectorize(
        #[inline(always)]
        || {
            let simd = isa.simd();
            let zero = isa.splat(0.0);
            for (index, rect) in boxes.iter().enumerate() {
                if keep_indices.len() == max_count {
                    break;
                }
                let mut max_iou = zero;
                for KeptBoxGroup { coordinates: [x1, y1, x2, y2], areas } in &groups {
                    for offset in vector_offsets::<I>(16) {
                        let left = simd.max_f32s(isa.splat(rect.x1), isa.load_f32(&x1[offset..]));
                        let top = simd.max_f32s(isa.splat(rect.y1), isa.load_f32(&y1[offset..]));
                        let right = simd.min_f32s(isa.splat(rect.x2), isa.load_f32(&x2[offset..]));
                        let bottom = simd.min_f32s(isa.splat(rect.y2), isa.load_f32(&y2[offset..]));
                        let width = simd.max_f32s(isa.sub(right, left), zero);
                        let intersection = isa.mul(width, simd.max_f32s(isa.sub(bottom, top), zero));
                        let union =
                            isa.sub(isa.add(isa.load_f32(&areas[offset..]), isa.splat(rect.area())), intersection);
                        let union = simd.max_f32s(union, isa.splat(f32::MIN_POSITIVE));
                        max_iou = simd.max_f32s(max_iou, simd.div_f32s(intersection, union));
                    }
                }
                if simd.reduce_max_f32s(max_iou) <= iou_threshold {
                    groups.resize(keep_indices.len() / 16 + 1, KeptBoxGroup::default());
                    let group = &mut groups[keep_indices.len() / 16];
                    let lane = keep_indices.len() % 16;
                    group
                        .coordinates
                        .iter_mut()
                        .zip(<[f32; 4]>::from(*rect))
                        .for_each(|(coordinates, coordinate)| coordinates[lane] = coordinate);
                    group.areas[lane] = rect.area();
                    keep_indices.push(index);
                }
            }
        },
    );
    keep_indices
}
