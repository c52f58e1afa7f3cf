"""The exact message of each `Reason` subclass. Other tests assert on reason types and fields."""

import pkgutil
from datetime import UTC, date, datetime, timedelta
from importlib import import_module
from pathlib import Path

import pytest

import fleet
from fleet.checks.cloud_checks import (
    GroupNeverSeen,
    LastDayShare,
    LimitsUnreadable,
    LimitsUnspecified,
    LimitTotal,
    ResourcesRemaining,
    ShareAtMost,
    ShareUnknown,
    TypeNotCoveredIn,
)
from fleet.checks.code_checks import FilesCleared, FileViolations, NeverMatched, NothingDeletedYet, RepositoryNotRead
from fleet.checks.rules import (
    ContainsText,
    FileExists,
    FileUnreadable,
    HasUnresolvedMention,
    MovedNotDeleted,
    MovedToExcludedPath,
    PossibleDeclaration,
    ReferencedFromRepository,
    ReferencesDeletedPath,
    UsesTarget,
)
from fleet.checks.stages import AwaitingSignOff, CheckDefinition, NoStages, SignedOff
from fleet.cloud.analysis import CloudDisabled
from fleet.cloud.coverage import (
    AuditLogUnreadable,
    CoverageSource,
    IntervalNotCovered,
    NotListed,
    ProjectNotRead,
    SamplesTruncated,
)
from fleet.cloud.inventory import (
    GpuDataMissing,
    IncompleteSnapshot,
    InUseOutsideScopes,
    MayBeFiltered,
    NoSnapshot,
    OnlyZonesListed,
    ScopeNotCovered,
    StaleSnapshot,
    TypeNotCovered,
    UndatedListing,
)
from fleet.cloud.machines import MachineKind
from fleet.clusters.capacity import (
    ClustersReadyForShutdown,
    IdleClusters,
    LimitKind,
    LimitsChanged,
    ManualConfirmationRequired,
    NoClusterFiles,
    NodeLimits,
    ShutDownClusters,
)
from fleet.clusters.observed import (
    ExcludedFromShare,
    FilesSkipped,
    NoTeardownGroups,
    ProjectsExcluded,
    UnknownChipCount,
)
from fleet.clusters.old_clusters import NoClusterFileForScheduler
from fleet.clusters.verdict import (
    AllClustersIdle,
    AlreadyShutDown,
    ClusterFileUnreadable,
    ClusterMachinesRan,
    ClusterNotVerifiedIdle,
    ClusterRunning,
    ClustersActive,
    ClustersUndetermined,
    ClustersUnobservable,
    HeadRunsWorkload,
    IdleWindow,
    MinimumSizeAboveZero,
    MinimumSizeUnknown,
    ObservedMachines,
    ProviderUnobservable,
    ReadyForShutdown,
    ShutdownConfirmed,
    StopNotObserved,
    TemplatesUnobservable,
    UnassignedMachinesRan,
    UnattributedMachinesRan,
)
from fleet.code.analysis import ListedInDecision
from fleet.code.codebase import (
    File,
    MainlineCommit,
    NoRepository,
    NotCloned,
    ObservationEvent,
    SignOffEvent,
    SourceLocation,
)
from fleet.code.discovery import Discovery
from fleet.code.frames.calls import CallCountChanged
from fleet.code.frames.cleanup import CleanupGroup, CleanupKind, MentionRow
from fleet.code.frames.indirect_uses import (
    JobsNamedAsTests,
    LibraryMayRunTarget,
    TransitiveDependency,
    UnresolvedLine,
    UnresolvedMentionsRemain,
    WorkloadDependsOnSupport,
)
from fleet.code.frames.verdict import SubmodulesSkipped, TargetNeverUsed, UnreadableSource, WorkloadRemains
from fleet.code.libraries import Library, LibraryRequirement, RequirementSource
from fleet.code.owners.ranking import AssignedInConfig, AuthorsInactive, CommitHistory, NoHumanCommit, RenamesNotInClone
from fleet.code.references.deletions import (
    EntryPoint,
    EntryPointKind,
    MayBeReferencedByUnreadable,
    OutOfScope,
    ReferencedBy,
    RequiredByDescendant,
)
from fleet.code.references.kinds import ReferenceKind
from fleet.code.uses import Role
from fleet.config.cloud import ShareOf
from fleet.config.code import DecisionKind
from fleet.config.stages import Unused
from fleet.git.repository import VersionNotInClone
from fleet.git.timeline import InRepository, NoCommitBefore, NoCommits, RepositoryExcluded, ShallowClone, StaleClone
from fleet.status.actions.cloud import (
    ClusterFindings,
    ClusterOverMaximum,
    ConflictingAttribution,
    LabelsRequired,
    NonzeroMinimumSize,
    PoolOverMaximum,
    RunningWithoutConfig,
    StoppedNodes,
    UnboundedDuplicatePools,
)
from fleet.status.actions.code import (
    FinishedOutOfOrder,
    NextFileToPort,
    Overdue,
    PackageDeclared,
    PartialPort,
    PortBlocked,
    StageSummary,
    UseIntroduced,
    WrappersSuspected,
)
from fleet.status.changes import ShareChanged
from fleet.status.deletions import (
    DanglingReferenceRemains,
    DecidedToPort,
    DecisionMatchesNothing,
    DecisionRequired,
    DeletionBlocked,
    StageBlocked,
    Unreferenced,
    UnrelatedButUsed,
)
from fleet.status.gaps import (
    GroupLastListed,
    GroupNotCovered,
    GroupNotListedInScopes,
    IncompleteScan,
    LateStart,
    UnknownForge,
)
from fleet.status.metrics import NoReadyMachines, NoStageHasEvidence, NoTeardownResourcesObserved
from fleet.status.verdict import NoBlockers, VerdictReasons
from fleet.utilization.coverage import AssetTypeTruncated, NoCompleteSample
from fleet.utilization.lifetimes import NoAuditLog
from fleet.utilization.usage import NoHighFrequencySamples
from fleet.utils.file_kinds import FileKind
from fleet.utils.reasons import MultipleReasons, Reason, Severity

EARLIER = datetime(2026, 3, 13, 12, tzinfo=UTC)
LATER = datetime(2026, 3, 20, 12, tzinfo=UTC)
IDLE_WINDOW = IdleWindow(None, EARLIER, LATER, ())
MACHINES = ObservedMachines(("node-1", "node-2"), frozenset({MachineKind.TPU_SLICE}), LATER)
MENTION = MentionRow(
    path="README.md",
    line=3,
    kind=FileKind.DOCS,
    term="ray",
    text="Start Ray.",
    apart=False,
    repo="api",
    loose=False,
    severity=Severity.INFO,
)

MESSAGES = [
    (GroupNeverSeen("firewalls"), "No snapshot has shown anything in the group `firewalls`. Check its patterns."),
    (
        TypeNotCoveredIn("tpu.googleapis.com/Node", ("projects/lab",)),
        "No complete snapshot covers tpu.googleapis.com/Node in projects/lab.",
    ),
    (
        ResourcesRemaining((("ray-ssh", "lab"),), LATER),
        "no snapshot confirms the deletion of ray-ssh in lab, as of 2026-03-20",
    ),
    (LimitsUnreadable("alpha.yaml"), "alpha.yaml could not be read"),
    (LimitsUnspecified("Ray", LimitKind.FLOORS), "No cluster file gives Ray's minimum nodes."),
    (LimitTotal("Ray", LimitKind.FLOORS, 3, ("alpha.yaml",)), "Ray's minimum nodes add up to 3, in alpha.yaml"),
    (ShareUnknown(), "the share is unknown, because no machine is ready or some are of unknown size"),
    (ShareAtMost("Ray", 0.25, "chips", ShareOf.TPU), "Ray has at most 25.0% of TPU chips"),
    (
        LastDayShare("Ray", 0.25, "chips", ShareOf.TPU),
        "between snapshots, Ray had 25.0% of TPU chips over the last 24 hours of samples",
    ),
    (FileViolations("app/job.py", 12, UsesTarget("ray"), 2), "app/job.py:12 uses ray (and 2 more files)"),
    (FileViolations("a.yaml", None, FileExists(), 0), "a.yaml still exists"),
    (FilesCleared(3), "3 files cleared"),
    (RepositoryNotRead("api"), "The check is about api, which is not among the repositories given with --repo."),
    (
        NeverMatched(("old/**",), date(2026, 3, 1), False),
        "Nothing has matched `old/**` since 2026-03-01. Check the spelling, or start earlier. Excluded files, lock "
        "files and overrides do not count.",
    ),
    (NothingDeletedYet(), "The migration has not deleted a file yet, so no reference can be broken."),
    (FileExists(), "still exists"),
    (UsesTarget("ray"), "uses ray"),
    (ContainsText("backend: ray"), "contains “backend: ray”"),
    (ReferencesDeletedPath("ops/launch.py"), "refers to ops/launch.py, which was deleted"),
    (ReferencedFromRepository("api", "app/job.py", 12), "is still referenced by app/job.py:12 in api"),
    (HasUnresolvedMention("backend: ray"), "has an unresolved reference, “backend: ray”"),
    (PossibleDeclaration("backend: ray"), "may declare the package, in “backend: ray”"),
    (MovedNotDeleted("old/job.py"), "was moved from old/job.py, not deleted"),
    (MovedToExcludedPath("old/job.py"), "was moved from old/job.py, and is no longer scanned"),
    (FileUnreadable("invalid encoding"), "could not be read: invalid encoding"),
    (NoStages(), "The config has no stages. Add [[stages]] with checks, as `fleet init` shows."),
    (CheckDefinition(Unused(unused=["ray"], under=["app/"])), "unused: ray (under app/)"),
    (AwaitingSignOff("operator"), "waiting for operator to sign off"),
    (SignedOff("operator", date(2026, 3, 1)), "signed off by operator on 2026-03-01"),
    (CloudDisabled(), "This migration is about code alone. To add a cloud side, set cloud.enabled = true."),
    (
        ProjectNotRead("lab"),
        "no snapshot covers the project lab: run `fleet snapshot --backfill`, with projects/lab in cloud.scopes",
    ),
    (
        NotListed("lab", "tpu.googleapis.com/Node", "us-east5-a"),
        "no snapshot of lab lists all TPU nodes in us-east5-a: run `fleet snapshot --backfill`",
    ),
    (
        SamplesTruncated("lab"),
        "the latest samples of lab have records that Google truncated: run `fleet snapshot --backfill`",
    ),
    (
        AuditLogUnreadable("lab", "the audit log of lab could not be read: permission was denied"),
        "the audit log of lab could not be read: permission was denied",
    ),
    (
        IntervalNotCovered("lab", CoverageSource.AUDIT_LOG, EARLIER, LATER),
        "no audit log of lab is stored between 03-13 12:00 and 03-20 12:00 UTC: run `fleet snapshot --backfill`, or"
        " set cloud.read_every to accept samples",
    ),
    (
        NoSnapshot(LATER),
        "There is no cloud snapshot on or before 2026-03-20. Run `fleet snapshot --scope projects/ID --backfill`, "
        "or give a saved listing with --inventory.",
    ),
    (UndatedListing("listing.json"), "listing.json does not say when it was read, and may have been filtered"),
    (IncompleteSnapshot("lab"), "the latest snapshot of lab was stored without --complete, so it may omit machines"),
    (
        StaleSnapshot("lab", timedelta(days=10), "tpu.googleapis.com/Node"),
        "the latest snapshot of lab that lists TPU nodes is stale: 10.0 days old",
    ),
    (
        OnlyZonesListed("lab", ("us-east5-a", "us-east5-b")),
        "the latest listings of lab cover only us-east5-a, us-east5-b",
    ),
    (GpuDataMissing(3), "3 VMs may have GPUs that the latest listing omits: take a live snapshot, or list as JSON"),
    (InUseOutsideScopes("lab", "Ray"), "Ray has machines in lab: add projects/lab to cloud.scopes"),
    (TypeNotCovered("tpu.googleapis.com/Node"), "No snapshot covers tpu.googleapis.com/Node. Take one that does."),
    (ScopeNotCovered("projects/lab"), "no complete snapshot covers projects/lab"),
    (
        MayBeFiltered(),
        "Every node listed has one scheduler's label, so the listing may have been filtered and gives no share. "
        "List all nodes, or store it with `fleet snapshot --from FILE --complete`.",
    ),
    (LimitsChanged(NodeLimits(2, 4), NodeLimits(0, 2)), "minimum nodes 2 → 0, maximum nodes 4 → 2"),
    (
        ClustersReadyForShutdown(("alpha", "beta")),
        "no worker ran in alpha, beta during the idle period. The `teardown` column of `clusters` has the commands",
    ),
    (
        ManualConfirmationRequired(("alpha", "beta")),
        "no snapshot can show alpha, beta: check that each is off, and record that in cloud.switched_off",
    ),
    (ShutDownClusters(("alpha", "beta")), "no machine is left of alpha, beta, so only the cluster files remain"),
    (IdleClusters(("alpha", "beta")), "no worker is running in alpha, beta"),
    (
        NoClusterFiles("Ray", "Iris"),
        "The repository has no cluster files of Ray or Iris. If it should, check cloud.old.files and "
        "cloud.new.files; if they were deleted, set an earlier `started`. If they are kept elsewhere, add that "
        "repository, or name the clusters in cloud.switched_off once they are off.",
    ),
    (
        ProjectsExcluded(("lab", "staging")),
        "Snapshots of lab, staging are excluded, because cloud.scopes does not include them.",
    ),
    (
        FilesSkipped(("alpha.yaml",), False),
        "Skipped 1 cluster file among the docs, examples or tests: alpha.yaml. To count one, name it in "
        "cloud.old.files or cloud.new.files.",
    ),
    (UnknownChipCount(3), "Chip counts exclude 3 ready machines whose size is unknown."),
    (
        ExcludedFromShare(MachineKind.GPU_VM, 3, ShareOf.TPU),
        "The share counts only TPU nodes, so it excludes 3 GPU VMs. Set cloud.share_of to change that.",
    ),
    (
        NoTeardownGroups(),
        "The config lists no cloud resources to delete. Add [[cloud.leftovers]] groups, as `fleet init` shows.",
    ),
    (NoClusterFileForScheduler("Ray"), "the repository has no cluster file of Ray: check cloud.old.files"),
    (ClusterFileUnreadable("alpha.yaml"), "the cluster file alpha.yaml cannot be read: fix it, or exclude it"),
    (
        MinimumSizeUnknown(),
        "no cluster file gives its minimum nodes: match its file in cloud.old.files, or delete its head",
    ),
    (
        HeadRunsWorkload(),
        "its file starts no workers, so any job runs on its head and cannot be observed: stop the head when idle",
    ),
    (MinimumSizeAboveZero(3), "its file sets a minimum of 3 nodes"),
    (ClusterMachinesRan(MACHINES), "2 nodes last ran on 2026-03-20"),
    (UnassignedMachinesRan("Ray", MACHINES), "2 Ray nodes last ran on 2026-03-20 without a cluster label"),
    (
        UnattributedMachinesRan("Ray", MACHINES),
        "2 unidentified nodes last ran on 2026-03-20 and could belong to Ray: describe node-1 and 1 more in "
        "cloud.known",
    ),
    (ClustersActive(("alpha", "beta"), 10), "2 of 10 clusters cannot be switched off yet: alpha, beta"),
    (ClustersUndetermined(("alpha", "beta")), "alpha, beta could not be confirmed idle"),
    (
        ClustersUnobservable(("alpha", "beta")),
        "no snapshot can show alpha, beta. When one is off, record that in cloud.switched_off",
    ),
    (
        TemplatesUnobservable(("template.yaml",)),
        "no snapshot can show the clusters that are made from template.yaml: when they are off, record that in "
        "cloud.switched_off, under the file's path",
    ),
    (
        ProviderUnobservable("aws"),
        "it runs on AWS, which no snapshot covers: when it is off, record that in cloud.switched_off",
    ),
    (
        IdleWindow(2016, EARLIER, LATER, ("tpu.googleapis.com/QueuedResource",)),
        "2,016 samples show none of its machines from 03-13 to 03-20 12:00 UTC (no snapshot lists queued "
        "resources); without the audit log, jobs can be missed",
    ),
    (
        ReadyForShutdown(IDLE_WINDOW, has_running_head=True),
        "minimum nodes are zero, and the audit log and the inventory show none of its machines from 03-13 to 03-20 "
        "12:00 UTC; its head is still running",
    ),
    (
        AlreadyShutDown(IDLE_WINDOW),
        "it is shut down: it has no head, and the audit log and the inventory show none of its machines from 03-13 "
        "to 03-20 12:00 UTC",
    ),
    (ShutdownConfirmed("operator", date(2026, 3, 1)), "it is shut down, as confirmed by operator on 2026-03-01"),
    (
        AllClustersIdle(IDLE_WINDOW, ("beta",)),
        "minimum nodes are zero, and the audit log and the inventory show none of its machines from 03-13 to 03-20 "
        "12:00 UTC; shutdown confirmed manually: beta",
    ),
    (
        StopNotObserved("alpha", "tpu.googleapis.com/Node", LATER),
        "alpha ran on 2026-03-20, and nothing shows when it stopped: backfill snapshots that list TPU nodes",
    ),
    (ClusterRunning("alpha"), "the cluster alpha is still running"),
    (ClusterNotVerifiedIdle("alpha"), "the cluster alpha is not confirmed idle"),
    (ListedInDecision(), "named in code.decisions"),
    (NoRepository(), "No repository was given. Add --repo PATH and --target NAME, or [code] to the config."),
    (NotCloned(Path("api"), "code.repo"), "There is nothing at api. Clone it there, or correct `code.repo`."),
    (MainlineCommit("api", 3, "0123456789abcdef"), "0123456789abcdef"),
    (ObservationEvent("20260320T120000Z-7f700057edaf"), "20260320T120000Z-7f700057edaf"),
    (SignOffEvent("operator"), "sign-off by operator"),
    (CallCountChanged(9, 4), "5 call sites removed, from 9 to 4"),
    (CleanupGroup(CleanupKind.DOCS, (MENTION,)), "`ray` on 1 line in 1 file: README.md"),
    (
        LibraryMayRunTarget(
            Library("modin", LibraryRequirement(12, "modin", "ray", RequirementSource.EXTRA), "requirements.txt"),
            (SourceLocation(File("api", "app/job.py"), 12),),
        ),
        "the library modin, referenced at app/job.py:12, may run ray: requirements.txt:12 declares it with the "
        "`ray` extra",
    ),
    (
        UnresolvedMentionsRemain((UnresolvedLine(File("api", "app/job.py"), 12, "backend: ray"),), "Ray"),
        "1 unresolved reference may still run Ray: app/job.py:12 “backend: ray”",
    ),
    (
        WorkloadDependsOnSupport(
            (
                TransitiveDependency(
                    SourceLocation(File("api", "app/job.py"), 12),
                    File("api", "ops/launch.py"),
                    Role.SUPPORT,
                    True,
                    ReferenceKind.IMPORTS,
                ),
            ),
            "Ray",
        ),
        "app/job.py:12 imports ops/launch.py, directly or indirectly, which uses Ray",
    ),
    (
        JobsNamedAsTests((File("api", "tests/train.py"),), "Ray"),
        "1 file with a test's name but no tests may run Ray: tests/train.py",
    ),
    (WorkloadRemains(3), "3 files still to port"),
    (WorkloadRemains(1, 1, "tests/test_a.py:20"), "1 test file still to port (tests/test_a.py:20)"),
    (UnreadableSource(("a.py", "b.py")), "2 source files could not be read: a.py, b.py"),
    (
        TargetNeverUsed("ray", date(2026, 3, 1)),
        "nothing has used `ray` since 2026-03-01: check its spelling, or give an earlier start",
    ),
    (
        SubmodulesSkipped(("libs/jobs",)),
        "Submodules are not scanned: libs/jobs. Add each to code.exclude, and to code.repos if it is part of the "
        "migration.",
    ),
    (RenamesNotInClone(), "The clone is partial, so renames cannot be followed. Clone again without --filter."),
    (AssignedInConfig(), "named in code.owners"),
    (NoHumanCommit(), "no commit by a person touches this file"),
    (
        AuthorsInactive(),
        "the repository's most active contributor, since no author of this file has committed for a year",
    ),
    (
        CommitHistory(3, 1767268800, False, "0123456789abcdef", 1772366400, "Add the launcher", 1773576000),
        "3 commits since 2026-01-01, chiefly 01234567 on 2026-03-01 “Add the launcher”; last active 2026-03-15",
    ),
    (ReferencedBy("run.sh", 1, ReferenceKind.RUNS), "run.sh:1 runs it"),
    (RequiredByDescendant("app/job.py"), "it is loaded implicitly for app/job.py, which remains"),
    (MayBeReferencedByUnreadable(("a.py", "b.py")), "a.py, b.py could not be read, and may refer to it"),
    (EntryPoint(EntryPointKind.TEST), "it is an entry point: a test"),
    (EntryPoint(EntryPointKind.MAIN_GUARD), "it is an entry point: a script with a __main__ guard"),
    (StaleClone(7), "The clone's last commit is 7 days old. If the project has moved on since, fetch it."),
    (
        RepositoryExcluded("api", NoRepository()),
        "The repository api is not counted, so totals may be too low. No repository was given. Add --repo PATH and "
        "--target NAME, or [code] to the config.",
    ),
    (
        InRepository("api", StaleClone(30)),
        "api: The clone's last commit is 30 days old. If the project has moved on since, fetch it.",
    ),
    (ShallowClone(), "The clone is shallow, and lacks history. Run `git fetch --unshallow` (CI: `fetch-depth: 0`)."),
    (OutOfScope(), "nothing names it, but the plan does not say to delete it"),
    (
        VersionNotInClone("app/job.py"),
        "The clone is partial, and lacks a version of app/job.py. Clone again without --filter.",
    ),
    (NoCommits(Path("api")), "api has no commits on its current branch. Commit something, or give --rev."),
    (NoCommitBefore(Path("api"), LATER, False), "api has no commit on or before 2026-03-20. Give a later --as-of."),
    (PoolOverMaximum("tpu_worker", 5, 4), "the pool tpu_worker has a maximum of 4 nodes and runs 5"),
    (ClusterOverMaximum(5, 4), "the cluster has a maximum of 4 nodes and runs 5"),
    (
        UnboundedDuplicatePools(("tpu_worker",)),
        "no maximum is set for tpu_worker, although another pool of the same accelerator has one",
    ),
    (RunningWithoutConfig(5, "alpha.yaml"), "the cluster still has 5 nodes, but alpha.yaml was deleted"),
    (RunningWithoutConfig(0, "a.yaml"), "the cluster still has a head node, but a.yaml was deleted"),
    (RunningWithoutConfig(1, None), "the cluster still has 1 node, but no cluster file describes it"),
    (NonzeroMinimumSize(3), "the minimum nodes in the cluster files add up to 3"),
    (ConflictingAttribution(("node-1", "node-2")), "both schedulers claim node-1, node-2"),
    (
        LabelsRequired(("node-1", "node-2")),
        "neither scheduler claims node-1, node-2: add labels, or a rule in cloud.known",
    ),
    (StoppedNodes(("node-1", "node-2")), "the latest snapshot lists node-1, node-2 as stopped or preempted"),
    (ClusterFindings(("alpha", "beta")), "alpha, beta"),
    (UseIntroduced(("ray",), "0123456789abcdef"), "01234567 added `ray`"),
    (NextFileToPort("app/job.py", 3, True), "Start with app/job.py, imported by 3 files"),
    (NextFileToPort("alone.py", 0, False), "alone.py"),
    (
        PartialPort(NextFileToPort("a.py", 0, True), ("b.py",)),
        "Start with a.py. 1 other file will be deleted instead: b.py",
    ),
    (PortBlocked("app/job.py", "Port jobs"), "app/job.py is in the stage “Port jobs”, which cannot start yet"),
    (StageSummary("Port jobs", FileViolations("a.py", 1, UsesTarget("ray"), 0)), "Port jobs: a.py:1 uses ray"),
    (
        Overdue(date(2026, 3, 1), StageSummary("Port jobs", FileViolations("a.py", 1, UsesTarget("ray"), 0))),
        "Due on 2026-03-01. Port jobs: a.py:1 uses ray",
    ),
    (FinishedOutOfOrder("Port jobs", ("prepare",)), "Port jobs finished before prepare, which it needs"),
    (
        WrappersSuspected((Discovery("app.ray_backend", "named after ray, and uses it"),)),
        "`app.ray_backend`: named after ray, and uses it. Run `fleet init` with the same options to add them to a "
        "config",
    ),
    (PackageDeclared("requirements.txt", 3, "ray==2.9", is_used=False), "requirements.txt:3 “ray==2.9”"),
    (ShareChanged((0.5, 0.25), (0.4, 0.2)), "50.0% → 25.0% of nodes, 40.0% → 20.0% of chips"),
    (DecidedToPort(), "the decision is to port it"),
    (
        StageBlocked("Delete the launcher", ("Port jobs",), None),
        "the stage “Delete the launcher” waits for “Port jobs”",
    ),
    (Unreferenced(("a.py", "b.py")), "no remaining file refers to a.py, b.py"),
    (
        DecisionRequired(("a.py", "b.py")),
        "nothing refers to a.py, b.py, but a person or a framework may run them. Port or delete? Record the answer "
        "in [[code.decisions]]",
    ),
    (
        DeletionBlocked("app/job.py", ReferencedBy("run.sh", 1, ReferenceKind.RUNS)),
        "the decision is to delete app/job.py, but run.sh:1 runs it",
    ),
    (
        DanglingReferenceRemains("app/job.py", 12, ReferenceKind.IMPORTS, "0123456789abcdef", "lib/job.py", 2),
        "app/job.py:12 still imports it, moved to lib/job.py in 01234567 (2 more references)",
    ),
    (
        DanglingReferenceRemains("README.md", 1, ReferenceKind.DOCUMENTS, "0123456789abcdef", None, 0),
        "README.md:1 still names it, deleted in 01234567",
    ),
    (
        DecisionMatchesNothing(DecisionKind.PORT, "api"),
        "the `port` decision matches no file in a repository named api. Correct it, or remove it if it has been "
        "carried out",
    ),
    (
        UnrelatedButUsed("app/job.py", 12, "ray", 2),
        "the decision says `unrelated`, but app/job.py:12 uses ray, so the file still counts, along with 2 more "
        "files. Port it, narrow the decision, or put the file in code.exclude",
    ),
    (
        GroupNotCovered("firewalls", "tpu.googleapis.com/Node"),
        "No snapshot covers tpu.googleapis.com/Node, so `firewalls` is unknown.",
    ),
    (
        GroupNotListedInScopes("firewalls", ("projects/lab",)),
        "No complete snapshot has listed `firewalls` in projects/lab.",
    ),
    (GroupLastListed("firewalls", LATER), "`firewalls` was last listed on 2026-03-20."),
    (
        IncompleteScan(3, "app/job.py", "invalid encoding"),
        "3 files could not be read, so uses may be missed. app/job.py: invalid encoding",
    ),
    (
        LateStart(date(2026, 3, 1)),
        "History starts on 2026-03-01, so the period's earlier changes to code are not listed.",
    ),
    (
        UnknownForge("api", "git.example.invalid"),
        "Nothing in api is linked, because git.example.invalid has no known web address. Set `web_url` in the config.",
    ),
    (NoTeardownResourcesObserved(), "No snapshot shows a cloud resource to delete."),
    (NoReadyMachines(ShareOf.TPU), "No TPU nodes are ready, so there is no share."),
    (NoStageHasEvidence(3), "Evidence is missing for 3 stages."),
    (NoBlockers(None), "no file is left to port"),
    (
        VerdictReasons((WorkloadRemains(3), MinimumSizeAboveZero(2))),
        "3 files still to port; its file sets a minimum of 2 nodes",
    ),
    (
        NoCompleteSample(7),
        "There is no complete sample of the machines in the last 7 days, so their use is unknown. Run `fleet "
        "snapshot --backfill`, or store an unfiltered listing with --complete.",
    ),
    (
        AssetTypeTruncated("tpu.googleapis.com/Node", ("us-east5-a",), LATER),
        "Google truncated records of tpu.googleapis.com/Node in us-east5-a, last on 2026-03-20. Their labels, "
        "states or sizes may be missing, so those samples prove nothing there.",
    ),
    (NoAuditLog(), "No audit log is stored. Run `fleet snapshot --backfill`, with roles/logging.viewer."),
    (
        NoHighFrequencySamples(7),
        "No day of the last 7 was sampled at least hourly, so the hours of use are unknown. Run `fleet snapshot "
        "--backfill`.",
    ),
    (
        MultipleReasons((NoRepository(), NoStages())),
        "No repository was given. Add --repo PATH and --target NAME, or [code] to the config. The config has no "
        "stages. Add [[stages]] with checks, as `fleet init` shows.",
    ),
]


def list_subclasses(base):
    return [descendant for child in base.__subclasses__() for descendant in (child, *list_subclasses(child))]


@pytest.mark.parametrize(("reason", "expected"), MESSAGES, ids=[type(reason).__name__ for reason, _ in MESSAGES])
def test_reason_is_formatted_as_expected_message(reason, expected):
    assert str(reason) == expected


def test_every_reason_class_has_example():
    for module in pkgutil.walk_packages(fleet.__path__, "fleet."):
        if not module.name.endswith("__main__"):
            import_module(module.name)
    # A base class that only shares fields has no message.
    concrete_classes = {cls for cls in list_subclasses(Reason) if hasattr(cls, "message") or not cls.__subclasses__()}
    assert concrete_classes - {type(reason) for reason, _ in MESSAGES} == set()
