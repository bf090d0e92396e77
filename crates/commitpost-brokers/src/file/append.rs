//! Appends lines to a file that other relays append to as well.
//!
//! Any relay may be frozen or killed between two system calls, or killed inside a write. So there
//! is no lock to hold, and the file is never cut, since a late cut would take acknowledged lines.
//!
//! - A batch is one `O_APPEND` write that ends in a line feed, and the kernel runs appends one at
//!   a time. So every byte before our own append is final, and if those bytes do not end in a line
//!   feed, they are the remains of a write that failed and was never acknowledged.
//! - Such remains are overwritten with spaces, which JSON allows before the next line's object.
//!   No append ever lands on those bytes, so it is safe to do this twice, or an hour late.
//! - We look before our write, so that no reader sees remains joined to a good line, and again
//!   after it, in case a writer died in between.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use serde::de::IgnoredAny;

const CHUNK: u64 = 64 << 10;

/// Returns once `lines` are on disk. `known` is the inode whose folder entry is on disk already.
pub fn append(path: &Path, lines: &[u8], known: &mut Option<u64>) -> io::Result<()> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)?;
    let before = file.metadata()?;
    if !lines.is_empty() {
        if !starts_line(&file, before.len())? {
            // The unfinished last line may be a write in progress. Appending a byte waits for that
            // write to end.
            let probe = append_once(&file, b" ")?;
            mend(path, &file, probe, true)?;
        }
        let start = append_once(&file, lines)?;
        mend(path, &file, start, false)?;
        file.sync_data()?;
    }
    if before.len() == 0 || *known != Some(before.ino()) {
        File::open(folder(&path.canonicalize()?))?.sync_all()?;
        *known = Some(before.ino());
    }
    Ok(())
}

pub fn folder(path: &Path) -> &Path {
    let parent = path.parent().filter(|dir| !dir.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Appends with one `write` call and returns where the bytes landed. A short write is not
/// continued, since another writer may have appended after it.
fn append_once(mut file: &File, bytes: &[u8]) -> io::Result<u64> {
    if file.write(bytes)? < bytes.len() {
        return Err(io::Error::other("a write was cut short. Is the disk full?"));
    }
    Ok(file.stream_position()? - bytes.len() as u64)
}

fn starts_line(file: &File, offset: u64) -> io::Result<bool> {
    let mut byte = [b'\n'];
    if offset > 0 {
        file.read_exact_at(&mut byte, offset - 1)?;
    }
    Ok(byte == [b'\n'])
}

/// Blanks the unfinished line that ends at `end`, where our own append starts. If that append is
/// a `spare` byte and the line lacks only its line feed, the line is finished instead.
fn mend(path: &Path, file: &File, end: u64, spare: bool) -> io::Result<()> {
    if starts_line(file, end)? {
        return Ok(());
    }
    // Linux ignores the offset of a write on a descriptor that appends.
    let mut editor = File::options().read(true).write(true).open(path)?;
    if editor.metadata()?.ino() != file.metadata()?.ino() {
        return Err(io::Error::other("it was replaced during a write"));
    }
    let start = line_start(file, end)?;
    editor.seek(io::SeekFrom::Start(start))?;
    let line = io::BufReader::new((&editor).take(end - start));
    if spare && serde_json::from_reader::<_, IgnoredAny>(line).is_ok() {
        return editor.write_all_at(b"\n", end);
    }
    editor.seek(io::SeekFrom::Start(start))?;
    io::copy(&mut io::repeat(b' ').take(end - start), &mut editor).map(drop)
}

fn line_start(file: &File, mut end: u64) -> io::Result<u64> {
    while end > 0 {
        let from = end.saturating_sub(CHUNK);
        let mut chunk = vec![0; (end - from) as usize];
        file.read_exact_at(&mut chunk, from)?;
        if let Some(index) = chunk.iter().rposition(|&byte| byte == b'\n') {
            return Ok(from + index as u64 + 1);
        }
        end = from;
    }
    Ok(0)
}
