from unsmear.cli.main import main

raise SystemExit(main())
