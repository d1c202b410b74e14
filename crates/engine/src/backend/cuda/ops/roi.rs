//! RoI feature extraction and its gradient.

use crate::backend::cuda::device::Buffer;
use crate::backend::cuda::launch::{BLOCK_SIZE, Cuda, Grid, vector_width, words};
use crate::error::{check_index, check_shape};
use crate::{Epilogue, Rect, Result, Roi, RoiBatch, Shape, Tensor};

/// The sizes of `Taps` and of one RoI's `bounds` in roi.cu.
const TAPS_BYTES: usize = 32;
const BOUNDS_BYTES: usize = 16;

/// `Roi` in roi.cu.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct DeviceRoi {
    image: u64,
    map_size: [u32; 2],
    corners: [f32; 4],
}

impl DeviceRoi {
    fn new(roi: &Roi, image: u64, [_, height, width, _]: Shape) -> Self {
        let Rect { x1, y1, x2, y2 } = roi.rect;
        Self { image, map_size: [height as u32, width as u32], corners: [y1, x1, y2, x2] }
    }
}

struct RoiBuffers {
    rois: Buffer,
    taps: Buffer,
    bounds: Buffer,
}

fn compute_roi_taps(
    cuda: &Cuda,
    batch: &RoiBatch,
    output_shape: Shape,
    to_device_roi: impl Fn(&Roi) -> DeviceRoi,
) -> Result<RoiBuffers> {
    let [roi_count, height, width, _] = output_shape;
    let rois = cuda.device.upload(&batch.rois.iter().map(to_device_roi).collect::<Vec<_>>())?;
    let taps = cuda.device.allocate(TAPS_BYTES * roi_count * (height + width))?;
    let bounds = cuda.device.allocate(BOUNDS_BYTES * roi_count)?;
    let arguments = words![rois, output_shape, batch.method as usize, taps, bounds];
    cuda.launch(c"compute_roi_taps", 1, Grid::with_warps(roi_count), arguments)?;
    Ok(RoiBuffers { rois, taps, bounds })
}

pub fn roi_extract(cuda: &Cuda, feature_maps: &[&Tensor], batch: &RoiBatch) -> Result<Tensor> {
    let map_shapes: Vec<Shape> = feature_maps.iter().map(|map| map.shape()).collect();
    cuda.compute_output(batch.output_shape(&map_shapes)?, Epilogue::default(), |writer| {
        let addresses = feature_maps.iter().map(|&map| cuda.activation_ptr(map)).collect::<Result<Vec<_>>>()?;
        let buffers = compute_roi_taps(cuda, batch, writer.shape, |roi| {
            let map_shape @ [_, height, width, channels] = map_shapes[roi.level];
            let image_offset = cuda.dtype.size_in_bytes([roi.image, height, width, channels]);
            DeviceRoi::new(roi, addresses[roi.level] + image_offset as u64, map_shape)
        })?;
        let arguments = words![buffers.rois, buffers.taps];
        cuda.launch_elementwise(c"roi_extract", vector_width(&writer.shape[3..]), arguments, writer)
    })
}

pub fn roi_extract_backward(
    cuda: &Cuda,
    grad: &Tensor,
    batch: &RoiBatch,
    map_shapes: &[Shape],
    level: usize,
    epilogue: Epilogue,
) -> Result<Tensor> {
    check_shape("roi_extract_backward", batch.output_shape(map_shapes)?, grad.shape())?;
    check_index("roi_extract_backward", level, map_shapes.len())?;
    let map_shape @ [batch_size, height, width, channels] = map_shapes[level];
    cuda.compute_output(map_shape, epilogue, |writer| {
        let buffers = compute_roi_taps(cuda, batch, grad.shape(), |roi| {
            DeviceRoi::new(roi, roi.image as u64, if roi.level == level { map_shape } else { [0; 4] })
        })?;
        let mut roi_ranges = vec![[0_u32; 2]; batch_size];
        for (index, roi) in (0..).zip(&batch.rois).filter(|(_, roi)| roi.level == level) {
            let [start, end] = roi_ranges[roi.image];
            roi_ranges[roi.image] = [if end == 0 { index } else { start }, index + 1];
        }
        let roi_ranges = cuda.device.upload(&roi_ranges)?;
        let vector_width = vector_width(&[channels]);
        let pixel_count = batch_size * height * width;
        let grid = Grid::new([pixel_count.div_ceil(BLOCK_SIZE / 32), channels.div_ceil(32 * vector_width), 1]);
        let arguments =
            words![cuda.activation_ptr(grad)?, grad.shape(), buffers.taps, buffers.bounds, roi_ranges, writer];
        cuda.launch(c"roi_extract_backward", vector_width, grid, arguments)
    })
}
