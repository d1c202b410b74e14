//! The splits that directory names declare.

use checkrail_detect::data::Splits;

use crate::support::TestDirectory;

#[test]
fn a_directory_named_after_a_class_declares_no_split() {
    let directory = TestDirectory::new();
    for (name, class) in [("beaker", "beaker"), ("test_tube", "Test Tube"), ("dev-boards", "dev_board")] {
        directory.write_voc_sample(&format!("flat/{name}/{name}"), class);
        directory.write_voc_sample(&format!("nested/train/{name}/{name}"), class);
    }
    assert_eq!(directory.load("flat").count_samples(Splits::NONE), 3);
    assert_eq!(directory.load("nested").count_samples(Splits::TRAIN), 3);
}

#[test]
fn a_split_directory_may_have_other_words_or_the_name_of_a_class() {
    let directory = TestDirectory::new();
    directory.write_voc_sample("data/train/a", "train");
    directory.write_voc_sample("data/test_images/b", "test_tube");
    let outcome = directory.load("data");
    assert_eq!([Splits::TRAIN, Splits::TEST].map(|split| outcome.count_samples(split)), [1, 1]);
}
