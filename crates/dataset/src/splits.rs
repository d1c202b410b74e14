//! The train, validation and test splits, and their conventional names.

use std::ops::{BitOr, BitOrAssign};
use std::path::Path;

/// A set of splits: lists may put one sample in several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Splits(u8);

impl BitOr for Splits {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Splits {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl FromIterator<Self> for Splits {
    fn from_iter<I: IntoIterator<Item = Self>>(splits: I) -> Self {
        splits.into_iter().fold(Self::NONE, BitOr::bitor)
    }
}

/// Returns the runs of alphabetic characters in `name`.
pub fn split_words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|character: char| !character.is_alphabetic()).filter(|word| !word.is_empty())
}

impl Splits {
    pub const NONE: Self = Self(0);
    pub const TRAIN: Self = Self(1);
    pub const VAL: Self = Self(2);
    pub const TEST: Self = Self(4);
    /// Pascal VOC's `trainval`, which is for training unless another list says otherwise.
    pub const TRAINVAL: Self = Self(8);
    const NAMES: [(Self, &str); 3] = [(Self::TRAIN, "train"), (Self::VAL, "val"), (Self::TEST, "test")];

    /// Returns the split of the last word in `name` that names one, as in `instances_val2017`. `dev` and `holdout` count
    /// only where no other word does, since COCO's `test-dev` is a test split.
    pub fn from_name(name: &str) -> Self {
        let name = name.to_lowercase();
        let parse_word = |word: &str| match word {
            "train" | "training" => Some(Self::TRAIN),
            "val" | "valid" | "validation" | "eval" | "minival" => Some(Self::VAL),
            "test" | "testing" => Some(Self::TEST),
            "trainval" => Some(Self::TRAINVAL),
            _ => None,
        };
        let parse_weak_word = |word: &str| match word {
            "dev" => Some(Self::VAL),
            "holdout" => Some(Self::TEST),
            _ => None,
        };
        let split = split_words(&name).filter_map(parse_word).last();
        split.or_else(|| split_words(&name).filter_map(parse_weak_word).last()).unwrap_or_default()
    }

    pub fn from_path(path: &Path) -> Self {
        Self::from_name(&path.to_string_lossy())
    }

    /// Replaces `trainval` with `train`, unless the set has `val`.
    pub fn resolve_trainval(self) -> Self {
        let rest = Self(self.0 & !Self::TRAINVAL.0);
        if self.intersects(Self::TRAINVAL) && !rest.intersects(Self::VAL) { rest | Self::TRAIN } else { rest }
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Returns each split in the set with its name, in the order train, val, test.
    pub fn iter(self) -> impl Iterator<Item = (Self, &'static str)> {
        Self::NAMES.into_iter().filter(move |&(split, _)| self.intersects(split))
    }

    /// Returns the names of the splits, such as `train and val`.
    pub fn join_names(self) -> String {
        self.iter().map(|(_, name)| name).collect::<Vec<_>>().join(" and ")
    }
}
