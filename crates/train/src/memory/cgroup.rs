//! The memory limits of this process's control group and its ancestors, as Slurm, systemd and containers set them.

use std::fs;
use std::path::{Path, PathBuf};

/// The names that differ between cgroup v1 and v2.
struct Version {
    filesystem_type: &'static str,
    /// The controller list of the hierarchy in `/proc/self/cgroup` contains this. It is empty for v2.
    controller: &'static str,
    limit_file: &'static str,
    /// The key in `memory.stat` for anonymous memory. The page cache is excluded, since it can be reclaimed.
    usage_key: &'static str,
}

const VERSIONS: [Version; 2] = [
    Version {
        filesystem_type: "cgroup",
        controller: "memory",
        limit_file: "memory.limit_in_bytes",
        usage_key: "total_rss",
    },
    Version { filesystem_type: "cgroup2", controller: "", limit_file: "memory.max", usage_key: "anon" },
];

struct Mount {
    /// The cgroup that is visible at `mount_point`. In a container it may not be the root of the hierarchy.
    cgroup: PathBuf,
    mount_point: PathBuf,
}

impl Version {
    /// Parses a line of `/proc/self/cgroup`, which has the form `ID:CONTROLLERS:PATH`.
    fn parse_membership<'a>(&self, line: &'a str) -> Option<&'a Path> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|controller| controller == self.controller).then_some(Path::new(path))
    }

    /// Parses a line of `/proc/self/mountinfo`, as proc_pid_mountinfo(5) describes it.
    fn parse_mount(&self, line: &str) -> Option<Mount> {
        let (mount_fields, filesystem_fields) = line.split_once(" - ")?;
        let [filesystem_type, _, options] = filesystem_fields.split(' ').collect::<Vec<_>>()[..] else { return None };
        let has_controller = self.controller.is_empty() || options.split(',').any(|option| option == self.controller);
        if filesystem_type != self.filesystem_type || !has_controller {
            return None;
        }
        let mut paths = mount_fields.split(' ').skip(3).map(|path| path.replace(r"\040", " ").replace(r"\134", r"\"));
        Some(Mount { cgroup: paths.next()?.into(), mount_point: paths.next()?.into() })
    }

    /// Returns the limit less the usage of the cgroup at `directory`, or `None` if it has no limit.
    fn read_available_bytes(&self, directory: &Path) -> Option<u64> {
        let limit: u64 = fs::read_to_string(directory.join(self.limit_file)).ok()?.trim().parse().ok()?;
        let statistics = fs::read_to_string(directory.join("memory.stat")).unwrap_or_default();
        let usage =
            statistics.lines().find_map(|line| line.strip_prefix(self.usage_key)?.strip_prefix(' ')?.parse().ok());
        Some(limit.saturating_sub(usage.unwrap_or(0)))
    }
}

/// Returns the bytes that the process can allocate before a cgroup reaches its limit, or `None` without a limit.
/// `process_directory` is `/proc/self`.
pub fn read_available_bytes(process_directory: &Path) -> Option<u64> {
    let read_file = |name| Some(String::from_utf8_lossy(&fs::read(process_directory.join(name)).ok()?).into_owned());
    let memberships = read_file("cgroup")?;
    let mounts = read_file("mountinfo")?;
    let mut available_bytes = Vec::new();
    for version in &VERSIONS {
        let Some(cgroup) = memberships.lines().find_map(|line| version.parse_membership(line)) else { continue };
        for mount in mounts.lines().filter_map(|line| version.parse_mount(line)) {
            let ancestors = cgroup.strip_prefix(&mount.cgroup).unwrap_or(Path::new("")).ancestors();
            available_bytes
                .extend(ancestors.filter_map(|path| version.read_available_bytes(&mount.mount_point.join(path))));
        }
    }
    available_bytes.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes `files` to a temporary directory that stands for both `/proc/self` and, as `ROOT`, `/sys/fs/cgroup`.
    fn read_from_files(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content.replace("ROOT", root.path().to_str().unwrap())).unwrap();
        }
        read_available_bytes(root.path())
    }

    const V2_MOUNT: (&str, &str) = ("mountinfo", "30 24 0:26 / ROOT/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");

    #[test]
    fn v2_ancestor_limit_is_reduced_by_the_usage_of_all_its_descendants() {
        let files = [
            V2_MOUNT,
            ("cgroup", "0::/slurm/job_7/step_0/task_0\n"),
            ("v2/slurm/memory.max", "9000\n"),
            ("v2/slurm/job_7/memory.max", "4000\n"),
            ("v2/slurm/job_7/memory.stat", "anon_thp 7\nanon 1500\nfile 2000\n"),
            ("v2/slurm/job_7/step_0/memory.max", "max\n"),
            ("v2/slurm/job_8/memory.max", "10\n"),
        ];
        assert_eq!(read_from_files(&files), Some(2500));
    }

    #[test]
    fn v1_limit_is_read_from_the_memory_hierarchy() {
        let files = [
            (
                "mountinfo",
                "1 0 0:1 / ROOT/cpu rw - cgroup cgroup rw,cpu\n2 0 0:2 / ROOT/v1 rw - cgroup cgroup rw,memory\n",
            ),
            ("cgroup", "5:cpu:/other\n4:memory:/system.slice/train.service\n0::/\n"),
            ("v1/memory.limit_in_bytes", "9223372036854771712\n"),
            ("v1/other/memory.limit_in_bytes", "10\n"),
            ("v1/system.slice/train.service/memory.limit_in_bytes", "4000\n"),
            ("v1/system.slice/train.service/memory.stat", "rss 1\ntotal_rss_huge 2\ntotal_rss 1000\n"),
        ];
        assert_eq!(read_from_files(&files), Some(3000));
    }

    #[test]
    fn container_mount_starts_below_the_root_of_the_hierarchy() {
        let files = [
            ("mountinfo", "2 0 0:2 /docker/abc ROOT/v1 ro - cgroup cgroup rw,memory\n"),
            ("cgroup", "4:memory:/docker/abc/job\n"),
            ("v1/memory.limit_in_bytes", "4000\n"),
            ("v1/job/memory.limit_in_bytes", "3000\n"),
        ];
        assert_eq!(read_from_files(&files), Some(3000));
    }

    #[test]
    fn unlimited_or_absent_cgroup_has_no_limit() {
        assert_eq!(read_from_files(&[V2_MOUNT, ("cgroup", "0::/user\n"), ("v2/user/memory.max", "max\n")]), None);
        assert_eq!(read_from_files(&[]), None);
    }
}
