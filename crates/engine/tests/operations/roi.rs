//! RoI feature extraction.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn roi_extract_and_its_gradient() {
    for (roi_count, channels) in [(0, 8), (1, 1), (23, 19), (5, 80)] {
        let map_shapes = [[2, 11, 13, channels], [2, 1, 2, channels]];
        for (method, output_size) in [
            (RoiMethod::RoiAlign, Size::square(7)),
            (RoiMethod::IntegerPatch, Size::square(3)),
            (RoiMethod::CropAndResize, Size::new(1, 14)),
            (RoiMethod::ResizeBilinearLegacy, Size::new(19, 5)),
        ] {
            let rois = random_rects(roi_count, 14.0).into_iter().enumerate().map(|(index, rect)| {
                let rounded = Rect::from(<[f32; 4]>::from(rect).map(f32::round));
                let rect = if method == RoiMethod::IntegerPatch { rounded } else { rect };
                Roi { level: index % 3 / 2, image: index % 2, rect }
            });
            let batch = RoiBatch { rois: rois.collect(), output_size, method };
            assert_matches_reference(&format!("{method:?}, {roi_count} RoIs"), |backend, cast| {
                let feature_maps = map_shapes.map(|shape| cast(&random_tensor(shape, 1)));
                let grad = cast(&random_tensor([roi_count, output_size.height, output_size.width, channels], 2));
                let backward =
                    |level: usize| backend.roi_extract_backward(&grad, &batch, &map_shapes, level, Epilogue::default());
                Ok([backend.roi_extract(&feature_maps.each_ref(), &batch)?, backward(0)?, backward(1)?])
            });
        }
    }
}
