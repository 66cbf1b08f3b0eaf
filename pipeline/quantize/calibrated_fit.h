#pragma once

#include "pipeline/quantize/fitter.h"

namespace tileq {

// Calibrates part by part, and fits each part's matrices while their feedback is in memory.
class CalibratedFit {
 public:
  // It keeps references to all of these. Every rank must construct it, and call what is not const.
  CalibratedFit(const ModelData& source, Fitter& fitter, const WriteOptions& options,
                Forecast& forecast);

  // Without the time, or the output's room on the disk.
  Estimate needs() const;
  bool serves(size_t index) const { return served_.contains(index); }

  // Deals the parts out. With `reused`, it starts from the latest rows that an earlier run left.
  void plan(const TextRows* reused);
  void run(TextRows& rows);

 private:
  int64_t bytes(const GraphPart& part) const {
    return calibration_.bytes(part, options_.cap.threads());
  }
  std::set<std::string> wanted_tensors() const;
  std::vector<RowRange> ranges_of(const GraphPart& part) const;
  std::vector<RowRange> share_of_head() const;
  void fit(const GraphPart& part, const std::vector<RowRange>& ranges, TextRows& rows,
           const BatchCalls& calls);
  Coverage gather_coverage() const;

  const ModelData& source_;
  Fitter& fitter_;
  const WriteOptions& options_;
  Forecast& forecast_;
  std::map<std::string, size_t> places_;  // Of the tensors.
  LayerwiseCalibration calibration_;
  GraphParts parts_;
  std::set<size_t> served_;
  int64_t first_stage_ = 0;
  std::span<const GraphPart> relayed_;
  std::unique_ptr<Relay> relay_;
  std::vector<RowRange> head_share_;
};

}  // namespace tileq
