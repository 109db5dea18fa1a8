//! Symbolic values: inputs, and ordered reductions of them.

/// One block of one rank's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Origin {
    pub rank: usize,
    pub block: usize,
}

/// What a block holds. Copies of a value are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value {
    /// The leftmost input in it.
    pub origin: Origin,
    /// How many inputs are in it.
    pub weight: usize,
    /// Its index in [`Reductions`], unless it is a bare input.
    reduction: Option<usize>,
}

impl Value {
    pub fn input(origin: Origin) -> Self {
        Self { origin, weight: 1, reduction: None }
    }
}

/// The operands of every reduction so far.
#[derive(Default)]
pub(super) struct Reductions(Vec<Box<[Value]>>);

impl Reductions {
    /// The result of one step over `operands`, of which there is at least one.
    pub fn reduce(&mut self, operands: &[Value]) -> Value {
        if let [only] = operands {
            return *only;
        }
        self.0.push(operands.into());
        let weight = operands.iter().map(|operand| operand.weight).fold(0, usize::saturating_add);
        Value { origin: operands[0].origin, weight, reduction: Some(self.0.len() - 1) }
    }

    /// The inputs in `value`, from left to right.
    pub fn inputs(&self, value: Value) -> impl Iterator<Item = Origin> {
        let (mut first, mut rest) = (Some(value), Vec::new());
        std::iter::from_fn(move || {
            let mut value = first.take().or_else(|| rest.pop())?;
            while let [leftmost, others @ ..] = self.operands(value) {
                rest.extend(others.iter().rev());
                value = *leftmost;
            }
            Some(value.origin)
        })
    }

    /// Whether two values come from the same steps over the same inputs, wherever those steps ran.
    pub fn same_expression(&self, first: Value, second: Value) -> bool {
        let (mut next, mut rest) = (Some((first, second)), Vec::new());
        while let Some((first, second)) = next {
            if first != second {
                let (left, right) = (self.operands(first), self.operands(second));
                if left.is_empty() || left.len() != right.len() {
                    return false;
                }
                rest.extend(left.iter().copied().zip(right.iter().copied()));
            }
            next = rest.pop();
        }
        true
    }

    /// Whether `value` is a bare input, or a single step over inputs of rising rank.
    pub fn is_serial(&self, value: Value) -> bool {
        let operands = self.operands(value);
        operands.iter().all(|operand| operand.weight == 1) && operands.is_sorted_by_key(|operand| operand.origin.rank)
    }

    fn operands(&self, value: Value) -> &[Value] {
        value.reduction.map_or(&[], |index| &self.0[index])
    }
}
