//! Bounds what this process logs, whatever a guest or a peer makes it want to say.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracing::dispatcher::{self, DefaultGuard};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::{Interest, Subscriber};
use tracing::{Dispatch, Event, Level, Metadata};

/// Each level may log this many lines at once, and then one more each [`INTERVAL`].
const BURST: u32 = 100;
const INTERVAL: Duration = Duration::from_secs(10);
const LEVELS: [Level; 5] = [
    Level::ERROR,
    Level::WARN,
    Level::INFO,
    Level::DEBUG,
    Level::TRACE,
];

/// While it lives, this thread's log is limited.
#[derive(Debug)]
pub(super) struct LogLimit {
    limited: Arc<Limited>,
    reported: Cell<Option<Instant>>,
    _default: DefaultGuard,
}

impl LogLimit {
    pub(super) fn new() -> Self {
        let limited = Arc::new(Limited {
            log: dispatcher::get_default(Dispatch::clone),
            paid_until: Mutex::new([Instant::now(); LEVELS.len()]),
            dropped: AtomicU64::new(0),
        });
        Self {
            _default: tracing::subscriber::set_default(limited.clone()),
            reported: Cell::new(None),
            limited,
        }
    }

    /// Says how many lines were dropped, if any were and it has not said so lately.
    pub(super) fn report(&self) {
        let dropped = &self.limited.dropped;
        if dropped.load(Ordering::Relaxed) > 0
            && self
                .reported
                .get()
                .is_none_or(|at| at.elapsed() >= INTERVAL)
        {
            self.reported.set(Some(Instant::now()));
            let count = dropped.swap(0, Ordering::Relaxed);
            dispatcher::with_default(&self.limited.log, || {
                tracing::warn!("dropped {count} log lines, which came too fast");
            });
        }
    }
}

impl Drop for LogLimit {
    fn drop(&mut self) {
        self.reported.set(None);
        self.report();
    }
}

#[derive(Debug)]
struct Limited {
    log: Dispatch,
    /// For each level, when its lines so far would have been written at the steady rate.
    paid_until: Mutex<[Instant; LEVELS.len()]>,
    dropped: AtomicU64,
}

impl Limited {
    fn admits(&self, level: Level, now: Instant) -> bool {
        let mut times = self
            .paid_until
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let mut levels = LEVELS.into_iter().zip(times.iter_mut());
        let Some((_, paid_until)) = levels.find(|(known, _)| *known == level) else {
            return false;
        };
        let next = now.max(*paid_until) + INTERVAL;
        let admits = next <= now + INTERVAL * BURST;
        if admits {
            *paid_until = next;
        }
        admits
    }
}

impl Subscriber for Limited {
    fn event(&self, event: &Event<'_>) {
        if self.admits(*event.metadata().level(), Instant::now()) {
            self.log.event(event);
        } else {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.log.register_callsite(metadata)
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.log.enabled(metadata)
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.log.new_span(span)
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        self.log.record(span, values);
    }

    fn record_follows_from(&self, span: &Id, follows: &Id) {
        self.log.record_follows_from(span, follows);
    }

    fn enter(&self, span: &Id) {
        self.log.enter(span);
    }

    fn exit(&self, span: &Id) {
        self.log.exit(span);
    }

    fn clone_span(&self, span: &Id) -> Id {
        self.log.clone_span(span)
    }

    fn try_close(&self, span: Id) -> bool {
        self.log.try_close(span)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_then_a_trickle_and_spares_other_levels() {
        let (limit, start) = (LogLimit::new(), Instant::now());
        let admitted = |level: Level, now: Instant| {
            (0..1000)
                .filter(|_| limit.limited.admits(level, now))
                .count()
        };
        assert_eq!(admitted(Level::DEBUG, start), 100);
        assert_eq!(admitted(Level::DEBUG, start + 3 * INTERVAL), 3);
        assert_eq!(admitted(Level::WARN, start), 100);
        assert_eq!(admitted(Level::DEBUG, start + 5000 * INTERVAL), 100);
    }
}
