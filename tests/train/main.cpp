// The tests of this folder run on every rank of one MPI job, and split it for each case.

#include <catch2/catch_session.hpp>

#include "train/trial.h"

const trainer::Ranks& trainer::test::world() {
  static const Job job;
  return job.ranks();
}

int main(int argc, char** argv) {
  trainer::test::world();
  Catch::Session session;
  session.configData().runOrder = Catch::TestRunOrder::Declared;  // the same on every rank
  session.configData().abortAfter = 1;
  const int status = session.run(argc, argv);
  // The other ranks may be waiting for this one.
  if (status != 0) trainer::Job::abort(status);
  return 0;
}
