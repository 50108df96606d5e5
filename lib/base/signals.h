#pragma once

/// What SIGTERM, SIGUSR1 and Ctrl-C do to this process.
namespace trainer::stop_signals {

/// They end it at once, with `status`. For as long as there is nothing to lose.
void exit_with(int status);

/// They are only noted, however often they come. A second Ctrl-C, a second or more after the first, ends the process.
void defer();

bool received();

}  // namespace trainer::stop_signals
