//! A constant-velocity Kalman filter of a box. Its noise is independent between the center's coordinates and the sides,
//! so it consists of four filters with two states each.

use checkrail_engine::Rect;

/// The standard deviations of the noise in a frame, as fractions of the box's side.
const POSITION_STD: f32 = 1.0 / 20.0;
const VELOCITY_STD: f32 = 1.0 / 160.0;
/// The standard deviation of a new track's unknown velocity, in sides per frame.
const INITIAL_VELOCITY_STD: f32 = 0.25;

#[derive(Clone, Copy)]
struct ScalarFilter {
    position: f32,
    velocity: f32,
    position_variance: f32,
    covariance: f32,
    velocity_variance: f32,
}

impl ScalarFilter {
    fn predict(&mut self, side: f32) {
        self.position += self.velocity;
        self.position_variance += 2.0 * self.covariance + self.velocity_variance + (POSITION_STD * side).powi(2);
        self.covariance += self.velocity_variance;
        self.velocity_variance += (VELOCITY_STD * side).powi(2);
    }

    fn update(&mut self, measurement: f32, side: f32) {
        let innovation_variance = self.position_variance + (POSITION_STD * side).powi(2);
        let position_gain = self.position_variance / innovation_variance;
        let velocity_gain = self.covariance / innovation_variance;
        let innovation = measurement - self.position;
        self.position += position_gain * innovation;
        self.velocity += velocity_gain * innovation;
        self.velocity_variance -= velocity_gain * self.covariance;
        self.covariance *= 1.0 - position_gain;
        self.position_variance *= 1.0 - position_gain;
    }
}

/// The filters of the center's x and y, the width and the height.
pub(super) struct BoxFilter([ScalarFilter; 4]);

/// Returns each filter's measurement, and the side that scales its noise.
fn measure_box(rect: Rect) -> [(f32, f32); 4] {
    let [x, y] = rect.center();
    let [width, height] = [rect.width(), rect.height()];
    [(x, width), (y, height), (width, width), (height, height)].map(|(measurement, side)| (measurement, side.max(1.0)))
}

impl BoxFilter {
    pub fn new(rect: Rect) -> Self {
        Self(measure_box(rect).map(|(position, side)| ScalarFilter {
            position,
            velocity: 0.0,
            position_variance: (2.0 * POSITION_STD * side).powi(2),
            covariance: 0.0,
            velocity_variance: (INITIAL_VELOCITY_STD * side).powi(2),
        }))
    }

    pub fn get_rect(&self) -> Rect {
        Rect::from_cxcywh(self.0.map(|filter| filter.position))
    }

    /// Advances by one frame. The size of an object that is not visible stays constant.
    pub fn predict(&mut self, is_visible: bool) {
        if !is_visible {
            self.0[2..].iter_mut().for_each(|filter| filter.velocity = 0.0);
        }
        let measurements = measure_box(self.get_rect());
        self.0.iter_mut().zip(measurements).for_each(|(filter, (_, side))| filter.predict(side));
    }

    pub fn update(&mut self, rect: Rect) {
        self.0
            .iter_mut()
            .zip(measure_box(rect))
            .for_each(|(filter, (measurement, side))| filter.update(measurement, side));
    }
}
