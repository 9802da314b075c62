//! Logs go to standard error, one line for each event, as text or JSON.

use std::{fmt, io};

use clap::{ArgAction, ValueEnum};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::registry::LookupSpan;

use crate::text::{Escaped, escape_in_json};

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct LogOptions {
    /// Log more than warnings: -v for events, -vv for each socket, -vvv for each call
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub(crate) verbose: u8,
    /// The form of the log on standard error
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl LogOptions {
    pub(crate) fn init(self) {
        let level = match self.verbose {
            0 => Level::WARN,
            1 => Level::INFO,
            2 => Level::DEBUG,
            _ => Level::TRACE,
        };
        let log = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(io::stderr)
            // Complaining about a closed standard error, on standard error, would panic.
            .log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => log.event_format(Line).init(),
            LogFormat::Json => {
                let log = log.with_writer(|| JsonToStderr).json();
                log.flatten_event(true).with_span_list(false).init();
            }
        }
    }
}

/// Logs an error with its causes. A reader that left early, as `head` does, is worth no message.
pub(crate) fn report(error: &anyhow::Error) {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    if kind != Some(io::ErrorKind::BrokenPipe) {
        tracing::error!("{error:#}");
    }
}

/// Takes whole lines of JSON, as the subscriber writes them.
struct JsonToStderr;

impl io::Write for JsonToStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let escaped = escape_in_json(&String::from_utf8_lossy(line));
        io::stderr().write_all(escaped.as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// `pinfork: warning: SPAN FIELDS: MESSAGE FIELDS`, escaped as a whole.
struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, DefaultFields> for Line {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, DefaultFields>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = String::new();
        for span in context
            .event_scope()
            .into_iter()
            .flat_map(|s| s.from_root())
        {
            if let Some(fields) = span.extensions().get::<FormattedFields<DefaultFields>>()
                && !fields.is_empty()
            {
                line += fields;
                line += ": ";
            }
        }
        context.format_fields(Writer::new(&mut line), event)?;
        let level = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            Level::INFO => "info",
            Level::DEBUG => "debug",
            Level::TRACE => "trace",
        };
        writeln!(out, "pinfork: {level}: {}", Escaped(line))
    }
}
