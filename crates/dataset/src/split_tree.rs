//! Which name in a path declares its split, where several could: in `val/Train`, `Train` is a class.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use checkrail_findings::lowercase_file_name;

use crate::{Splits, split_words};

/// For each directory, the splits that the names of its entries give.
pub struct SplitTree(HashMap<PathBuf, Splits>);

/// Returns `path` and those of its ancestors whose own name gives a split, innermost first, each with that split.
fn list_named_ancestors(path: &Path) -> impl Iterator<Item = (&Path, Splits)> {
    let named = path.ancestors().map(|ancestor| (ancestor, Splits::from_name(&lowercase_file_name(ancestor))));
    named.filter(|(_, splits)| !splits.is_empty())
}

impl SplitTree {
    /// `paths` are relative to the data's directory.
    pub fn new<'a>(paths: impl Iterator<Item = &'a Path>) -> Self {
        let mut splits_by_parent: HashMap<PathBuf, Splits> = HashMap::new();
        let distinct: HashSet<_> = paths.map(Path::as_os_str).collect();
        for (path, splits) in distinct.into_iter().flat_map(|path| list_named_ancestors(path.as_ref())) {
            *splits_by_parent.entry(path.parent().unwrap_or(path).into()).or_default() |= splits;
        }
        Self(splits_by_parent)
    }

    /// Returns the split of the innermost name in `path` that has another split beside it, or else of the innermost name.
    /// Inside a train directory, a file or a directory named exactly `val` or `test` still declares its own split.
    pub fn get_splits(&self, path: &Path) -> Splits {
        let Some((innermost, innermost_splits)) = list_named_ancestors(path).next() else { return Splits::NONE };
        let has_sibling_split = |(ancestor, _): &(&Path, Splits)| {
            ancestor.parent().and_then(|parent| self.0.get(parent)).is_some_and(|splits| splits.count() > 1)
        };
        let is_explicit = innermost.extension().is_some() || split_words(&lowercase_file_name(innermost)).count() == 1;
        match list_named_ancestors(path).find(has_sibling_split) {
            Some((_, splits)) if !(is_explicit && splits.resolve_trainval() == Splits::TRAIN) => splits,
            _ => innermost_splits,
        }
    }
}
