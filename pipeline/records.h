// Each job's result as JSON, which is how the C API and Python get it. Callers read these fields by
// name, so one may be added, but never renamed or removed.
#pragma once

#include <nlohmann/json.hpp>

#include "pipeline/chat/reply.h"
#include "pipeline/jobs/compare.h"
#include "pipeline/jobs/files.h"
#include "pipeline/jobs/generate.h"
#include "pipeline/jobs/imatrix.h"
#include "pipeline/jobs/ladder.h"
#include "pipeline/jobs/quantize.h"
#include "pipeline/jobs/scoring.h"

namespace tileq {

using Record = nlohmann::ordered_json;

Record record_of(const QuantizeResult& result);
Record record_of(const ImatrixResult& result);
Record record_of(const PerplexityResult& result);
Record record_of(const CompareResult& result);
Record record_of(const LadderResult& result);
Record record_of(const Generation& result);
Record record_of(const Reply& result);
Record record_of(const std::vector<int32_t>& tokens);
Record record_of(const ModelData& model);
Record record_of(const VerifyResult& result);
Record record_of(const DumpResult& result);

// Such as "u32" or "string[49152]".
std::string type_text(const Value& value);

}  // namespace tileq
