//! The valid values of a numeric setting.

use std::cmp::Ordering;
use std::fmt;
use std::ops::{Bound, RangeBounds};

/// A bound or a value. Integers are kept exact, since an f64 cannot hold every u64.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => left.partial_cmp(right),
            _ => self.to_f64().partial_cmp(&other.to_f64()),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(value) => write!(formatter, "{value}"),
            Self::Float(value) if value == 0.0 || (1e-4..1e15).contains(&value.abs()) => write!(formatter, "{value}"),
            Self::Float(value) => write!(formatter, "{value:e}"),
        }
    }
}

/// A field type whose numbers can be checked against a [`Constraint`]: a number, or an option, array or list of them.
pub trait Numeric {
    fn to_numbers(&self) -> Vec<Number>;
}

macro_rules! implement_for_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Number {
            fn from(value: $integer) -> Self {
                Self::Integer(value as i128)
            }
        }

        impl Numeric for $integer {
            fn to_numbers(&self) -> Vec<Number> {
                vec![Number::from(*self)]
            }
        }
    )*};
}

implement_for_integers!(u8, u16, u32, u64, usize, i32);

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<f32> for Number {
    /// Converts through the shortest decimal form, so that `0.99_f32` equals the bound `0.99`.
    fn from(value: f32) -> Self {
        Self::Float(value.to_string().parse().unwrap_or(f64::NAN))
    }
}

impl Numeric for f32 {
    fn to_numbers(&self) -> Vec<Number> {
        vec![Number::from(*self)]
    }
}

impl Numeric for f64 {
    fn to_numbers(&self) -> Vec<Number> {
        vec![Number::from(*self)]
    }
}

impl<T: Numeric> Numeric for Option<T> {
    fn to_numbers(&self) -> Vec<Number> {
        self.iter().flat_map(T::to_numbers).collect()
    }
}

impl<T: Numeric> Numeric for Vec<T> {
    fn to_numbers(&self) -> Vec<Number> {
        self.iter().flat_map(T::to_numbers).collect()
    }
}

impl<T: Numeric, const N: usize> Numeric for [T; N] {
    fn to_numbers(&self) -> Vec<Number> {
        self.iter().flat_map(T::to_numbers).collect()
    }
}

/// The set of valid numbers. It never contains NaN or an infinity.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    /// From `min` to `max`, including `min`.
    Range {
        min: Number,
        max: Bound<Number>,
    },
    GreaterThan(Number),
    OneOf(Vec<Number>),
}

impl Constraint {
    /// A `range` without a start begins at 0.
    pub(crate) fn from_range<T: Into<Number> + Copy>(range: &impl RangeBounds<T>) -> Self {
        let min = match range.start_bound() {
            Bound::Included(&start) | Bound::Excluded(&start) => start.into(),
            Bound::Unbounded => Number::Integer(0),
        };
        Self::Range { min, max: range.end_bound().map(|&end| end.into()) }
    }

    pub(crate) fn contains(&self, number: Number) -> bool {
        number.to_f64().is_finite()
            && match self {
                Self::Range { min, max } => (Bound::Included(*min), *max).contains(&number),
                Self::GreaterThan(bound) => number > *bound,
                Self::OneOf(choices) => choices.contains(&number),
            }
    }

    /// Returns the requirement for an error message, such as `must be in 1..=4096`.
    pub(crate) fn format_requirement(&self) -> String {
        match self {
            Self::Range { max: Bound::Unbounded, .. } | Self::GreaterThan(_) => format!("must be {self}"),
            Self::Range { .. } => format!("must be in {self}"),
            Self::OneOf(_) => format!("must be one of {self}"),
        }
    }
}

/// The notation of `docs/settings.md`: `1..=4096`, `0..1`, `>= 1`, `> 0` or `1, 3, 5`.
impl fmt::Display for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range { min, max: Bound::Included(max) } => write!(formatter, "{min}..={max}"),
            Self::Range { min, max: Bound::Excluded(max) } => write!(formatter, "{min}..{max}"),
            Self::Range { min, max: Bound::Unbounded } => write!(formatter, ">= {min}"),
            Self::GreaterThan(bound) => write!(formatter, "> {bound}"),
            Self::OneOf(choices) => {
                formatter.write_str(&Vec::from_iter(choices.iter().map(Number::to_string)).join(", "))
            }
        }
    }
}
