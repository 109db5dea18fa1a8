//! Joining, subgroups and leaving.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;

use allhands::{Builder, ErrorKind, Group};

use crate::arguments::{cleared, list, natural, required, text};
use crate::error::{Error, Result, allhands_error, guard};
use crate::work::allhands_work;

/// One rank's place among the ranks that make calls together. Each must be passed to `allhands_close` once.
pub struct allhands_group(Group);

/// Joins the job that a launcher started this process in: `allhands run`, torchrun, mpirun, srun or Kubernetes.
///
/// `settings` is NULL, or a list of texts such as "timeout=90s" that ends with NULL. Each overrides the variable of its
/// name, here `ALLHANDS_TIMEOUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_from_env(
    settings: *const *const c_char,
    group: *mut *mut allhands_group,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe { form(group, || connect(Builder::from_env()?, settings)) }
}

/// Joins as `rank` of `size`, and returns when all ranks have. They meet at `address`, a "host:port" of rank 0's, or,
/// if that is NULL, in the store that the `store` setting names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_connect(
    rank: c_int,
    size: c_int,
    address: *const c_char,
    settings: *const *const c_char,
    group: *mut *mut allhands_group,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        form(group, || {
            let builder = Group::builder(natural("rank", rank)?, natural("size", size)?);
            connect(if address.is_null() { builder } else { builder.address(text("address", address)?) }, settings)
        })
    }
}

/// This rank, from 0. It is -1 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_rank(group: Option<&allhands_group>) -> c_int {
    group.map_or(-1, |group| group.0.rank() as c_int)
}

/// The number of ranks. It is -1 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_size(group: Option<&allhands_group>) -> c_int {
    group.map_or(-1, |group| group.0.size() as c_int)
}

/// Forms a group of `count` `ranks`, which are numbered in it in the order given. Only they call this, all with the same
/// list. It also works on a group that has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_subgroup(
    group: Option<&allhands_group>,
    ranks: *const c_int,
    count: usize,
    subgroup: *mut *mut allhands_group,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe {
        form(subgroup, || {
            let ranks = list("ranks", ranks, count)?.iter().map(|&rank| natural("ranks[i]", rank));
            Ok(required("group", group)?.0.subgroup(&ranks.collect::<Result<Vec<_>>>()?)?)
        })
    }
}

/// Forms a group of the ranks that pass the same `colour`, ordered by `key` and then by rank. Every rank calls this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_split(
    group: Option<&allhands_group>,
    colour: c_int,
    key: c_int,
    subgroup: *mut *mut allhands_group,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    unsafe { form(subgroup, || Ok(required("group", group)?.0.split(natural("colour", colour)?, key.into())?)) }
}

/// Lists the ranks that are not known to have died or left, for `allhands_subgroup`. `ranks` needs room for all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_survivors(
    group: Option<&allhands_group>,
    ranks: *mut c_int,
    count: *mut usize,
) -> *mut allhands_error {
    guard(|| {
        let (ranks, count) = (required("ranks", NonNull::new(ranks))?, required("count", NonNull::new(count))?);
        let survivors = required("group", group)?.0.survivors();
        // SAFETY: the caller vouches for the room, and there are no more survivors than ranks.
        unsafe {
            survivors.iter().enumerate().for_each(|(index, &rank)| ranks.add(index).write(rank as c_int));
            count.write(survivors.len());
        }
        Ok(())
    })
}

/// Fails every current and later call on the group, on all ranks, with an error that gives `reason`. It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_abort(group: Option<&allhands_group>, reason: *const c_char) -> *mut allhands_error {
    guard(|| {
        // SAFETY: the caller's promise. Text in another encoding is no reason to leave the peers waiting.
        let reason = (!reason.is_null()).then(|| unsafe { CStr::from_ptr(reason) }.to_string_lossy());
        required("group", group)?.0.abort(&required("reason", reason)?);
        Ok(())
    })
}

/// Finishes the calls that were started, waits until peers have all that this rank sent, and frees `group` even if
/// that failed. No other thread may be using it.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_close(group: Option<Box<allhands_group>>) -> *mut allhands_error {
    guard(|| Ok(required("group", group)?.0.close()?))
}

/// Runs the body of a call on `group`. It is given the place for the call's work, if the call is to be started.
/// `work` must be null or writable.
#[inline]
pub(crate) unsafe fn call(
    group: Option<&allhands_group>,
    work: *mut *mut allhands_work,
    body: impl FnOnce(&Group, Option<&mut *mut allhands_work>) -> Result<()>,
) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    let work = unsafe { cleared(work) };
    guard(|| body(&required("group", group)?.0, work))
}

/// Runs the body of a function that leaves a new group in `place`, which must be null or writable.
unsafe fn form(place: *mut *mut allhands_group, body: impl FnOnce() -> Result<Group>) -> *mut allhands_error {
    // SAFETY: the caller's promise.
    let place = unsafe { cleared(place) };
    guard(|| {
        let place = place.ok_or_else(|| Error::invalid("the place for the new group is NULL"))?;
        *place = Box::into_raw(Box::new(allhands_group(body()?)));
        Ok(())
    })
}

/// `settings` must be null, or a list of strings that ends with null.
unsafe fn connect(mut builder: Builder, mut settings: *const *const c_char) -> Result<Group> {
    allhands::log_from_env().map_err(|error| Error::new(ErrorKind::Settings, error.to_string()))?;
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(&setting) = settings.as_ref().filter(|setting| !setting.is_null()) {
            // The error leaves the text out, since it may be a token.
            let unnamed = || Error::new(ErrorKind::Settings, "a setting must have the form name=value");
            let (name, value) = text("settings[i]", setting)?.split_once('=').ok_or_else(unnamed)?;
            builder = builder.parse_setting(name.trim(), value);
            settings = settings.add(1);
        }
    }
    Ok(builder.connect()?)
}
