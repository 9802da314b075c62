//! What is wrong with a job or its libraries, apart from the answer that it hears.

use std::path::Path;

use super::findings::Findings;
use super::job::{Job, Server};
use super::libraries::{TRUSTS_SINCE, Verbs};
use super::memory::{HugePool, KIB};
use super::text::size;
use super::variables::HUGE_PAGES_SAFE;

/// Something that makes a job fail, and its cure.
pub(super) struct Trouble {
    /// It follows "This job hears 1, but".
    pub(super) what: String,
    pub(super) step: String,
}

/// How sure it is that libibverbs keeps registered memory from children.
#[derive(Clone, Copy)]
enum Hiding {
    /// So many bytes are hidden now.
    Seen(u64),
    /// This variable asks for it.
    ByVariable(&'static str),
    /// Its code can ask for it, and nothing has been registered yet.
    ByCaller,
    /// No job was named, and any may ask for it.
    IfAsked,
}

impl Findings {
    /// What the job shows, or will certainly meet. The gravest comes first.
    pub(super) fn troubles(&self) -> Vec<Trouble> {
        let mut troubles = Vec::from_iter(self.sure_hiding());
        troubles.extend(self.hiding_by_a_current_libibverbs());
        troubles.extend(self.limit_troubles());
        troubles.extend(self.possible_hiding());
        troubles
    }

    /// Those that no answer and no library changes.
    pub(super) fn limit_troubles(&self) -> Vec<Trouble> {
        let mut troubles = Vec::new();
        if let Some(job) = &self.job {
            troubles.extend(too_few_descriptors(job));
            troubles.extend(job.huge_pools.iter().filter_map(short_pool));
            troubles.extend(many_mappings(job));
        }
        troubles.extend(self.memlock());
        troubles
    }

    /// A libibverbs that hides memory even after a 1, and that has been asked to.
    pub(super) fn sure_hiding(&self) -> Option<Trouble> {
        let (verbs, hiding) = self.hiding()?;
        self.is_sure(hiding)
            .then(|| self.hiding_trouble(verbs, hiding))
    }

    /// From rdma-core 51 it hides memory only if it heard no 1 when it was asked to.
    fn hiding_by_a_current_libibverbs(&self) -> Option<Trouble> {
        let (job, verbs) = (self.job.as_ref()?, &self.libraries.verbs);
        let are_current = verbs.iter().all(|verbs| verbs.drops_dontfork == Some(true));
        if job.hidden == 0 || verbs.is_empty() || !are_current || self.libraries.has_cuda {
            return None;
        }
        Some(Trouble {
            what: is_hidden(job.hidden),
            step: "Restart the job where its first query is answered: its libibverbs hides memory \
                   only if it heard no 1 then, as under a seccomp profile that denies \
                   NETLINK_RDMA. If memory is still hidden, other code of the job asks for \
                   MADV_DONTFORK, and children that need that memory must be started with spawn."
                .into(),
        })
    }

    fn possible_hiding(&self) -> Option<Trouble> {
        let (verbs, hiding) = self.hiding()?;
        (!self.is_sure(hiding)).then(|| self.hiding_trouble(verbs, hiding))
    }

    /// A job whose registration of a huge page has failed has hidden nothing, and is sick all the same.
    fn is_sure(&self, hiding: Hiding) -> bool {
        match hiding {
            Hiding::Seen(_) | Hiding::ByVariable(_) => true,
            Hiding::ByCaller => self.splits_huge_pages(),
            Hiding::IfAsked => false,
        }
    }

    fn hiding(&self) -> Option<(&Verbs, Hiding)> {
        let mut copies = self.libraries.verbs.iter();
        let verbs = copies.find(|verbs| verbs.drops_dontfork != Some(true))?;
        let by_variable = self.working_variable().map(Hiding::ByVariable);
        // With nothing registered, what a GPU job hides is its driver's doing.
        let is_cudas = self.libraries.has_cuda && self.memlock.used == 0;
        let hiding = match &self.job {
            None => by_variable.unwrap_or(Hiding::IfAsked),
            Some(job) if job.hidden > 0 && !is_cudas => Hiding::Seen(job.hidden),
            // It has registered memory and hidden none, and it is too late to begin.
            Some(job) if job.memlock.used > 0 => by_variable?,
            Some(_) if self.libraries.fork_init_caller.is_some() => {
                by_variable.unwrap_or(Hiding::ByCaller)
            }
            Some(_) => by_variable?,
        };
        Some((verbs, hiding))
    }

    /// Whether libibverbs would advise on part of a hugetlb page, which Linux refuses.
    fn splits_huge_pages(&self) -> bool {
        let is_prepared = self
            .variables
            .iter()
            .any(|variable| variable.name == HUGE_PAGES_SAFE);
        !is_prepared && self.job.as_ref().is_some_and(|job| job.has_hugetlb)
    }

    fn hiding_trouble(&self, verbs: &Verbs, hiding: Hiding) -> Trouble {
        let what = match hiding {
            Hiding::Seen(bytes) => is_hidden(bytes),
            _ if self.splits_huge_pages() => {
                "it has hugetlb pages, and registering part of one fails with `Invalid argument` \
                 once ibv_fork_init has been called"
                    .into()
            }
            Hiding::ByVariable(name) => {
                format!("{name} has this libibverbs hide registered memory from children")
            }
            Hiding::ByCaller | Hiding::IfAsked => {
                "this libibverbs hides registered memory from children when it is asked to".into()
            }
        };
        let who_asks = match (self.working_variable(), &self.libraries.fork_init_caller) {
            (_, Some(caller)) => format!("{} can call ibv_fork_init by itself.", caller.display()),
            (Some(name), None) => self.about_unsetting(name),
            (None, None) => "NCCL and UCX before 1.22 ask by themselves.".into(),
        };
        let upgrade = match self.is_sure(hiding) {
            true => "Upgrade",
            false => "If forked children crash or mappings run out, upgrade",
        };
        let is_old = if verbs.drops_dontfork.is_some() {
            "is"
        } else {
            "may be"
        };
        let mut step = format!(
            "{upgrade} rdma-core to {TRUSTS_SINCE} or later: {} {is_old} older, and hides memory on \
             request even after a 1. {who_asks}",
            verbs.path.display()
        );
        if self.splits_huge_pages() {
            step += " Until then, register whole huge pages only: part of one gives EINVAL.";
        }
        if self.libraries.has_cuda && matches!(hiding, Hiding::Seen(_)) {
            step +=
                " CUDA may hide some of that memory itself: `pinfork doctor --gpu` shows whether.";
        }
        Trouble { what, step }
    }

    /// Unsetting it is safe only if no library needs it.
    fn about_unsetting(&self, name: &str) -> String {
        let Some(job) = &self.job else {
            return format!("`pinfork doctor --pid PID` tells whether a job needs {name}.");
        };
        let all_ask = !self.libraries.has_unread
            && self.libraries.deaf_fabric().is_none()
            && (self.libraries.verbs.iter()).all(|verbs| verbs.asks == Some(true));
        // Something that we cannot see, such as a profile that denies the socket, may be in the way.
        let is_sure_to_hear = self.hears.is_1()
            && !self.hears_is_inferred
            && (job.server.is_some() || !job.is_filtered);
        if !(all_ask && is_sure_to_hear) {
            return format!("{name} is such a request, and the job may need it.");
        }
        format!(
            "Or unset {name}, which this process's libraries do not need, unless it loads more \
             later or passes it to a process with older ones."
        )
    }

    fn memlock(&self) -> Option<Trouble> {
        let uses_rdma = match self.job {
            Some(_) => !self.libraries.verbs.is_empty(),
            None => Path::new("/dev/infiniband").exists(),
        };
        let limit = self.memlock.binding_limit()?;
        let what = if self.memlock.is_near_limit() {
            format!(
                "it has pinned {} of the {} that its memlock limit allows",
                size(self.memlock.used),
                size(limit)
            )
        } else if uses_rdma && limit < AMPLE_MEMLOCK {
            format!(
                "a memlock limit of {} leaves little room to register memory",
                size(limit)
            )
        } else {
            return None;
        };
        let step = format!(
            "Raise the memlock limit, with `ulimit -l unlimited`, `--ulimit memlock=-1` or \
             LimitMEMLOCK=infinity: beyond {}, ibv_reg_mr fails with `Cannot allocate memory`.",
            size(limit)
        );
        Some(Trouble { what, step })
    }
}

/// A registration that fails leaves no trace, so a limit below this is a trouble whatever is pinned.
/// The usual defaults are 64 KiB and 8 MiB.
const AMPLE_MEMLOCK: u64 = KIB * KIB * KIB;

fn is_hidden(bytes: u64) -> String {
    let size = size(bytes);
    format!("{size} of its memory is hidden from its children, which crash if they touch it")
}

/// pinfork serves a socket in full only on certain descriptors, and the first are just below this.
const FEWEST_DESCRIPTORS: u64 = 256;

fn too_few_descriptors(job: &Job) -> Option<Trouble> {
    let limit = job.descriptor_limit?;
    let is_served = matches!(job.server, Some(Server::Answers(_)));
    (is_served && limit < FEWEST_DESCRIPTORS).then(|| Trouble {
        what: format!(
            "with a limit of {limit} open files its libibverbs may get no socket that it can \
             bind, and then assumes 0"
        ),
        step: format!(
            "Raise the limit on open files to at least {FEWEST_DESCRIPTORS}, with `ulimit -n`, \
             `--ulimit nofile=` or LimitNOFILE."
        ),
    })
}

fn short_pool(pool: &HugePool) -> Option<Trouble> {
    let HugePool {
        page_size,
        pinned,
        free,
    } = *pool;
    let missing = pinned.checked_sub(free).filter(|&missing| missing > 0)?;
    Some(Trouble {
        what: format!(
            "its forks can fail with `Cannot allocate memory`: up to {pinned} private huge \
             pages are pinned, and {free} are free"
        ),
        step: format!(
            "Add {missing} to {}/nr_hugepages, and {pinned} for each further child that lives at \
             the same time: a child gets a copy of every pinned page. Or fork before registering, \
             or start children with spawn.",
            HugePool::folder(page_size)
        ),
    })
}

fn many_mappings(job: &Job) -> Option<Trouble> {
    job.mappings.is_near_limit().then(|| Trouble {
        what: "it is close to the limit on mappings".into(),
        step: "Raise vm.max_map_count: at that many mappings, mmap and registration fail.".into(),
    })
}
