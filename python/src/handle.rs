//! What each of a group's Python objects holds.

use std::sync::Arc;

use crate::closing::KeepOpen;
use crate::errors::Errors;

#[derive(Clone)]
pub struct Handle {
    pub group: allhands::Group,
    pub errors: Errors,
    pub keep_open: Arc<KeepOpen>,
}

impl Handle {
    /// The first handle to a group that has just formed.
    pub fn new(group: allhands::Group, errors: Errors) -> Self {
        Self { keep_open: Arc::new(KeepOpen::new(&group)), group, errors }
    }
}
