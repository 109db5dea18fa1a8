//! A store in a directory, for hosts that share a file system.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::interface::{MAX_VALUE_BYTES, Store, check_entry, check_key};
use super::waiting::poll;

/// A store with one file for each key, in a directory that every rank can see.
///
/// It takes no locks: a value is written under a temporary name and then renamed or linked, which NFS too does
/// atomically. Files are named by a hash of their key and only their owner can read them. They stay until the
/// directory is removed.
#[derive(Clone, Debug)]
pub struct FileStore {
    directory: PathBuf,
}

impl FileStore {
    /// Opens the store in `directory`, which is made, private to this user, if it does not exist.
    pub fn open(directory: impl AsRef<Path>) -> io::Result<Self> {
        let store = Self { directory: std::path::absolute(directory)? };
        DirBuilder::new().recursive(true).mode(0o700).create(&store.directory).map_err(|error| store.locate(error))?;
        Ok(store)
    }

    fn path(&self, key: &str) -> PathBuf {
        self.directory.join(format!("{:x}", Sha256::digest(key)))
    }

    /// Writes `value` to a file of its own, and has `publish` give the complete file its lasting name.
    fn write(&self, value: &[u8], publish: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let draft = self.directory.join(format!(".draft-{:016x}", getrandom::u64().map_err(io::Error::from)?));
        let outcome = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)
            .and_then(|mut file| file.write_all(value).and_then(|()| close(file)))
            .and_then(|()| publish(&draft));
        let _ = fs::remove_file(&draft);
        outcome.map_err(|error| self.locate(error))
    }

    fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        // An NFS client remembers that a name was absent, until it is made to look at the directory again.
        File::open(&self.directory).map_err(|error| self.locate(error))?;
        match read_bounded(path) {
            Ok(value) => Ok(Some(value)),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) => Ok(None),
            Err(error) => Err(self.locate(error)),
        }
    }

    fn locate(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("store directory {:?}: {error}", self.directory))
    }
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        check_entry(key, value)?;
        self.write(value, |draft| fs::rename(draft, self.path(key)))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<Vec<u8>> {
        check_entry(key, value)?;
        let path = self.path(key);
        match self.write(value, |draft| link_unless_present(draft, &path)) {
            Ok(()) => Ok(value.to_vec()),
            // NFS also says this when it repeats a request that had succeeded. Reading settles either case.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                poll(Duration::from_secs(5), || self.read(&path))?.ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    fn get(&self, key: &str, patience: Duration) -> io::Result<Option<Vec<u8>>> {
        check_key(key)?;
        let path = self.path(key);
        poll(patience, || self.read(&path))
    }
}

/// Closing a file is what sends it to an NFS server, and so is where a full disk shows. Dropping it would lose that error.
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor was the file's own, and is not used again whether or not the call succeeds.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// NFS has hard links but no exclusive rename, and some other file systems have only the rename.
fn link_unless_present(draft: &Path, path: &Path) -> io::Result<()> {
    fs::hard_link(draft, path).or_else(|error| match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::Unsupported => crate::os::rename_unless_present(draft, path),
        _ => Err(error),
    })
}

/// Reads a value, without following a symbolic link or blocking on a pipe that has taken its place.
fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_VALUE_BYTES as u64 {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("{path:?} was not written by a store")));
    }
    let mut value = Vec::with_capacity(metadata.len() as usize);
    file.take(metadata.len()).read_to_end(&mut value)?;
    Ok(value)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Arc;

    use super::*;
    use crate::store::conformance;

    #[test]
    fn conforms_and_leaves_only_private_files_in_its_directory() {
        let parent = tempfile::tempdir().unwrap();
        let directory = parent.path().join("store");
        conformance::check(|| Arc::new(FileStore::open(&directory).unwrap()));

        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
        assert_eq!(fs::metadata(&directory).unwrap().permissions().mode() & 0o777, 0o700);
        for entry in fs::read_dir(&directory).unwrap().map(Result::unwrap) {
            assert_eq!(entry.file_name().len(), 64, "{entry:?}");
            assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
    }

    #[test]
    fn foreign_files_are_errors() {
        let directory = tempfile::tempdir().unwrap();
        let store = FileStore::open(directory.path()).unwrap();
        store.set("real", b"value").unwrap();
        std::os::unix::fs::symlink(store.path("real"), store.path("link")).unwrap();
        File::create(store.path("huge")).unwrap().set_len(1 << 30).unwrap();
        for key in ["link", "huge"] {
            assert!(store.get(key, Duration::ZERO).is_err(), "{key}");
        }
    }

    /// Makes `close` fail on this thread as it does on NFS when the server's disk is full. qemu does not allow that.
    #[cfg(target_os = "linux")]
    fn fail_every_close() -> io::Result<()> {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
        let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = [
            instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, 1, libc::SYS_close as u32),
            instruction(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSPC as u32),
            instruction(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel copies the program, which binds this thread alone.
        let result = unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_value_whose_file_fails_to_close_is_an_error_and_is_not_published() {
        let directory = tempfile::tempdir().unwrap();
        let store = FileStore::open(directory.path()).unwrap();
        let write = || [store.set("key", b"value"), store.set_if_absent("other", b"value").map(drop)];
        let on_full_disk = || fail_every_close().map(|()| write());
        let outcomes = match std::thread::scope(|scope| scope.spawn(on_full_disk).join().unwrap()) {
            Ok(outcomes) => outcomes,
            Err(error) => return crate::skip::because(&format!("a seccomp filter is refused: {error}")),
        };
        for outcome in outcomes {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::StorageFull);
        }
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }

    #[test]
    fn errors_name_the_directory() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = FileStore::open(file.path()).unwrap_err();
        assert!(error.to_string().contains(file.path().to_str().unwrap()), "{error}");
    }
}
