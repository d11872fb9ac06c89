# The few-shot class splits of five data sets.

hmdb51:  # Zhang et al., ECCV 2020
  train: [brush_hair, catch, chew, clap, climb, climb_stairs, dive, draw_sword, dribble, drink,
    fall_floor, flic_flac, handstand, hug, jump, kiss, pullup, punch, push, ride_bike, ride_horse,
    shake_hands, shoot_bow, situp, stand, sword, sword_exercise, throw, turn, walk, wave]
  val: [cartwheel, eat, golf, hit, laugh, shoot_ball, shoot_gun, smile, somersault, swing_baseball]
  test: [fencing, kick, kick_ball, pick, pour, pushup, run, sit, smoke, talk]

ucf101:  # Zhang et al., ECCV 2020
  train: [ApplyEyeMakeup, Archery, BabyCrawling, BalanceBeam, BandMarching, BaseballPitch,
    Basketball, BasketballDunk, BenchPress, Biking, Billiards, BlowDryHair, BodyWeightSquats,
    Bowling, BoxingPunchingBag, BoxingSpeedBag, BreastStroke, BrushingTeeth, CricketBowling,
    Drumming, Fencing, FieldHockeyPenalty, FrisbeeCatch, FrontCrawl, Haircut, Hammering,
    HeadMassage, HulaHoop, JavelinThrow, JugglingBalls, JumpingJack, Kayaking, Knitting, LongJump,
    Lunges, MilitaryParade, Mixing, MoppingFloor, Nunchucks, ParallelBars, PizzaTossing,
    PlayingCello, PlayingDhol, PlayingFlute, PlayingPiano, PlayingSitar, PlayingTabla,
    PlayingViolin, PoleVault, PullUps, PushUps, Rafting, RopeClimbing, Rowing, ShavingBeard, Skijet,
    SoccerJuggling, SoccerPenalty, SumoWrestling, Swing, TableTennisShot, TaiChi, ThrowDiscus,
    TrampolineJumping, Typing, UnevenBars, WalkingWithDog, WallPushups, WritingOnBoard, YoYo]
  val: [ApplyLipstick, CricketShot, HammerThrow, HandstandPushups, HighJump, HorseRiding,
    PlayingDaf, PlayingGuitar, Shotput, SkateBoarding]
  test: [BlowingCandles, CleanAndJerk, CliffDiving, CuttingInKitchen, Diving, FloorGymnastics,
    GolfSwing, HandstandWalking, HorseRace, IceDancing, JumpRope, PommelHorse, Punch,
    RockClimbingIndoor, SalsaSpin, Skiing, SkyDiving, StillRings, Surfing, TennisSwing,
    VolleyballSpiking]

ucf101_reduced:  # the 13 classes of the reduced study. The last five by name are novel.
  train: [ApplyEyeMakeup, ApplyLipstick, Archery, BabyCrawling, BalanceBeam, BandMarching,
    BaseballPitch, Basketball]
  val: []
  test: [JumpingJack, LongJump, Punch, TennisSwing, WalkingWithDog]

ssv2_full:  # Cao et al., CVPR 2020
  train: [Bending something until it breaks, Closing something, Covering something with something,
    Dropping something behind something, Dropping something in front of something,
    Dropping something into something, Folding something, Holding something,
    Holding something next to something, Letting something roll along a flat surface,
    Letting something roll down a slanted surface,
    Lifting a surface with something on it but not enough for it to slide down,
    Lifting something with something on it, Moving away from something with your camera,
    Moving something across a surface until it falls down,
    Moving something and something closer to each other,
    Moving something and something so they collide with each other, Moving something down,
    Moving something up, Plugging something into something, Poking a hole into something soft,
    Poking something so lightly that it doesn't or almost doesn't move,
    Poking something so that it falls over, Pouring something into something,
    Pouring something into something until it overflows, Pouring something onto something,
    Pretending to be tearing something that is not tearable,
    Pretending to close something without actually closing it, Pretending to pick something up,
    Pretending to put something next to something, Pretending to spread air onto something,
    Pretending to take something out of something, Pulling something onto something,
    Pulling two ends of something so that it gets stretched,
    Pulling two ends of something so that it separates into two pieces,
    Pushing something from left to right, Pushing something off of something,
    Pushing something so that it falls off the table, Pushing something so that it slightly moves,
    Putting number of something onto something, Putting something and something on the table,
    Putting something onto a slanted surface but it doesn't glide down,
    Putting something onto something,
    Putting something similar to other things that are already on the table,
    Showing a photo of something to the camera, Showing something behind something,
    Something colliding with something and both are being deflected,
    Spilling something next to something, Spilling something onto something,
    Spinning something that quickly stops spinning, Spreading something onto something,
    Squeezing something, Stuffing something into something, Taking something from somewhere,
    Tearing something into two pieces,
    Tilting something with something on it slightly so it doesn't fall down,
    Tilting something with something on it until it falls off,
    "Tipping something with something in it over, so something in it falls out",
    Turning the camera downwards while filming something,
    Turning the camera left while filming something,
    Turning the camera upwards while filming something,
    Twisting (wringing) something wet until water comes out, Twisting something,
    Uncovering something]
  val: [Holding something over something,
    "Lifting something up completely, then letting it drop down",
    "Lifting up one end of something, then letting it drop down",
    Plugging something into something but pulling it right out as you remove your hand,
    Pretending or failing to wipe something off of something,
    "Pretending to pour something out of something, but something is empty",
    Pushing something so it spins, Putting something in front of something,
    Scooping something up with something, Showing something to the camera,
    Taking one of many similar things on the table, Throwing something in the air and catching it]
  test: [Approaching something with your camera, Digging something out of something,
    Dropping something next to something, Dropping something onto something,
    Failing to put something into something because something does not fit,
    Lifting up one end of something without letting it drop down, Picking something up,
    Poking a stack of something without the stack collapsing, Pouring something out of something,
    Pretending to open something without actually opening it,
    Pretending to put something behind something, Pretending to put something into something,
    Pretending to put something underneath something, Pretending to sprinkle air onto something,
    Pulling something from left to right, Pulling something out of something,
    Pushing something from right to left, "Removing something, revealing something behind",
    Showing something next to something, Showing that something is empty,
    Spilling something behind something, Taking something out of something,
    Throwing something in the air and letting it fall, Tipping something over]

diving48:  # Markham et al., arXiv 2406.01073. `labels` is ordered by the data set's class indices
  train: [Forward_45som_NoTwis_TUCK, Reverse_35som_NoTwis_TUCK, Reverse_15som_NoTwis_PIKE,
    Reverse_25som_NoTwis_PIKE, Reverse_25som_15Twis_PIKE, Back_2som_15Twis_FREE,
    Back_2som_25Twis_FREE, Inward_15som_NoTwis_PIKE, Reverse_15som_15Twis_FREE,
    Reverse_Dive_NoTwis_TUCK, Reverse_15som_35Twis_FREE, Reverse_25som_NoTwis_TUCK,
    Back_3som_NoTwis_TUCK, Reverse_15som_05Twis_FREE, Back_25som_NoTwis_TUCK,
    Back_25som_25Twis_PIKE, Back_35som_NoTwis_TUCK, Back_15som_NoTwis_TUCK,
    Forward_Dive_NoTwis_PIKE, Back_15som_NoTwis_PIKE, Forward_25som_2Twis_PIKE,
    Forward_25som_NoTwis_TUCK, Inward_Dive_NoTwis_PIKE, Back_3som_NoTwis_PIKE,
    Reverse_15som_25Twis_FREE, Back_25som_15Twis_PIKE, Back_15som_25Twis_FREE,
    Back_15som_05Twis_FREE]
  val: [Forward_35som_NoTwis_TUCK, Forward_25som_1Twis_PIKE, Forward_25som_NoTwis_PIKE,
    Inward_25som_NoTwis_PIKE, Back_Dive_NoTwis_TUCK, Back_Dive_NoTwis_PIKE,
    Inward_15som_NoTwis_TUCK, Forward_1som_NoTwis_PIKE, Reverse_Dive_NoTwis_PIKE]
  test: [Forward_25som_3Twis_PIKE, Forward_15som_1Twis_FREE, Back_15som_15Twis_FREE,
    Forward_35som_NoTwis_PIKE, Inward_25som_NoTwis_TUCK, Back_25som_NoTwis_PIKE,
    Forward_15som_2Twis_FREE, Back_35som_NoTwis_PIKE, Inward_35som_NoTwis_TUCK,
    Forward_15som_NoTwis_PIKE]
  labels: [Back_15som_05Twis_FREE, Back_15som_15Twis_FREE, Back_15som_25Twis_FREE,
    Back_15som_NoTwis_PIKE, Back_15som_NoTwis_TUCK, Back_25som_15Twis_PIKE, Back_25som_25Twis_PIKE,
    Back_25som_NoTwis_PIKE, Back_25som_NoTwis_TUCK, Back_2som_15Twis_FREE, Back_2som_25Twis_FREE,
    Back_35som_NoTwis_PIKE, Back_35som_NoTwis_TUCK, Back_3som_NoTwis_PIKE, Back_3som_NoTwis_TUCK,
    Back_Dive_NoTwis_PIKE, Back_Dive_NoTwis_TUCK, Forward_15som_1Twis_FREE,
    Forward_15som_2Twis_FREE, Forward_15som_NoTwis_PIKE, Forward_1som_NoTwis_PIKE,
    Forward_25som_1Twis_PIKE, Forward_25som_2Twis_PIKE, Forward_25som_3Twis_PIKE,
    Forward_25som_NoTwis_PIKE, Forward_25som_NoTwis_TUCK, Forward_35som_NoTwis_PIKE,
    Forward_35som_NoTwis_TUCK, Forward_45som_NoTwis_TUCK, Forward_Dive_NoTwis_PIKE,
    Forward_Dive_NoTwis_STR, Inward_15som_NoTwis_PIKE, Inward_15som_NoTwis_TUCK,
    Inward_25som_NoTwis_PIKE, Inward_25som_NoTwis_TUCK, Inward_35som_NoTwis_TUCK,
    Inward_Dive_NoTwis_PIKE, Reverse_15som_05Twis_FREE, Reverse_15som_15Twis_FREE,
    Reverse_15som_25Twis_FREE, Reverse_15som_35Twis_FREE, Reverse_15som_NoTwis_PIKE,
    Reverse_25som_15Twis_PIKE, Reverse_25som_NoTwis_PIKE, Reverse_25som_NoTwis_TUCK,
    Reverse_35som_NoTwis_TUCK, Reverse_Dive_NoTwis_PIKE, Reverse_Dive_NoTwis_TUCK]

rocog_v2:  # All are test classes, ordered by the data set's class indices
  train: []
  val: []
  test: [Advance, Attention, Rally, MoveForward, Halt, FollowMe, MoveInReverse]
