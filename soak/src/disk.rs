//! The folder with commitpost's own files, on a file system that can be made full.

use std::{path::Path, process::Command};

use commitpost_testkit::{TempDir, temp_dir};

const ROOMY: &str = "size=4g";

pub struct Disk {
    dir: TempDir,
    pub mounted: bool,
}

impl Disk {
    pub fn new(mounted: bool) -> Self {
        let disk = Self {
            dir: temp_dir(),
            mounted,
        };
        let ready = !mounted || disk.mount(&["-t", "tmpfs", "-o", ROOMY, "soak"]);
        assert!(
            ready,
            "cannot mount a tmpfs. Run scripts/soak as root, or add --no-full-disk"
        );
        disk
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Shrinks the file system to what is in use, which it refuses if that has grown meanwhile.
    pub fn fill(&self) {
        let shrink = |spare: u64| {
            let df = Command::new("df")
                .args(["-B1", "--output=used"])
                .arg(self.path())
                .output();
            let text = String::from_utf8(df.unwrap().stdout).unwrap();
            let used: u64 = text.split_whitespace().last().unwrap().parse().unwrap();
            self.mount(&["-o", &format!("remount,size={}", used + spare)])
        };
        assert!(
            (0..100).any(|tries| shrink(tries * 8192)),
            "cannot shrink the file system"
        );
    }

    pub fn free(&self) {
        assert!(self.mount(&["-o", &format!("remount,{ROOMY}")]));
    }

    fn mount(&self, arguments: &[&str]) -> bool {
        let output = Command::new("mount")
            .args(arguments)
            .arg(self.path())
            .output();
        output.is_ok_and(|output| output.status.success())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if self.mounted {
            let _ = Command::new("umount")
                .arg("--lazy")
                .arg(self.path())
                .status();
        }
    }
}
