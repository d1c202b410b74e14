//! The stable name of each kind of finding. docs/findings.md explains them.

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Code {
    // Files and settings
    CannotRead,
    CannotWrite,
    BadSetting,
    UnknownSetting,
    BadConfig,
    NotApplied,
    NoError,
    NoDevice,
    Ranks,
    CannotExport,
    OutOfMemory,
    Internal,
    // Labels
    NoLabels,
    Format,
    AmbiguousFormat,
    UnusedFile,
    BadEncoding,
    BadLabelFile,
    BadObject,
    UnknownClass,
    ClassList,
    ReducedShapes,
    // Images
    MissingImage,
    MovedImage,
    AmbiguousImage,
    UnlabelledImage,
    UnreadableImage,
    TruncatedImage,
    NoObjects,
    MissingSize,
    SizeMismatch,
    Orientation,
    DeepImage,
    DuplicateImage,
    Masks,
    // Boxes
    EmptyBox,
    SwappedCorners,
    ClippedBox,
    BoxOutside,
    DuplicateBox,
    IgnoredRegions,
    BoxConvention,
    // Classes and splits
    ClassSpelling,
    RareClass,
    Splits,
    NoSuchSplit,
    UnreadableSplit,
    NearDuplicate,
    TrainingSamples,
    TooMuchSkipped,
    NoBoxes,
    // Speech
    MissingClip,
    UnlabelledClip,
    UnreadableClip,
    SilentClip,
    ClippedClip,
    LongClip,
    DuplicateClip,
    TextLength,
    UnknownSymbol,
    Digits,
    // The plan
    SmallObjects,
    AnchorReach,
    AnchorsInside,
    Crowded,
    SmallBatch,
    // Weights
    Download,
    BadWeights,
    WeightsMismatch,
    Transfer,
    // The run
    RunExists,
    CannotResume,
    Diverged,
    StoppedEarly,
    LearnedLittle,
    Interrupted,
}

impl Code {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;
}
