// A run's first checkpoint. Shard 0 writes it whole, so a start is just a recovery from it.
#pragma once

#include <absl/status/status.h>

#include "server/checkpoint/file.h"

namespace accrual {

// What a new run starts from: the job's initial weights.
Checkpoint FromWeights(HostBuffer weights);

// The initial rows that a script has sent after its constants, which it removes from those.
RowBlocks TakeTableTensors(const v1::Graph& graph, std::string& constants);

// For a run that goes on from another.
absl::Status CheckSameTables(const v1::Graph& before, const v1::Graph& now);

// Fails unless the job can go on from `other`, a whole checkpoint of another run.
absl::Status CheckCanResumeFrom(const Checkpoint& other, const v1::Job& job,
                                const v1::Graph& graph);

// The version of the rules by which workers are to read their data, and what they are to keep of
// the encodings: those of the run that a new one starts from, or else of the one on the disk.
v1::Preprocessing PreprocessingToFollow(const std::optional<Checkpoint>& start_from,
                                        const Disk& disk);
v1::Preprocessing PreprocessingToFollow(v1::Preprocessing stored);

// Fails if the new data has the other run's columns or classes in another order, and warns of any
// other change in what the weights' inputs and outputs mean.
absl::Status CheckSameMeaning(const v1::Preprocessing& before, const v1::Preprocessing& now);

// Makes either into a checkpoint of this job on this worker's data. It keeps as much of another
// run's position and optimizer as still has a meaning, and logs what it does not.
Checkpoint MakeFirstCheckpoint(Checkpoint source, const v1::Job& job, const v1::Graph& graph,
                               const v1::Ready& first);

// Says what raising the epochs since the checkpoint does to the schedule, and notes it.
void NoteRaisedEpochs(const v1::Job& job, v1::Manifest& manifest);

}  // namespace accrual
