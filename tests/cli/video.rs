//! A video without ffmpeg. The reference tests cover videos with it.

use crate::support::{TestDirectory, run_expecting_status};

#[test]
fn a_video_without_ffmpeg_says_what_to_install() {
    let test_dir = TestDirectory::from_fixture("format-3");
    test_dir.write("clip.MP4", "");
    run_expecting_status(1, test_dir.build_command("predict run clip.MP4").env("PATH", ""))
        .assert_error("no-ffmpeg", &["clip.MP4", "install"]);
    let output = run_expecting_status(1, test_dir.build_command("predict run clip.MP4 data/00.png").env("PATH", ""));
    output.assert_skipped("no-ffmpeg", &["clip.MP4"]).assert_output_contains(&["00.png"]);
}
